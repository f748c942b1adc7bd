"""One module for each format, whose `scenes` describes the images in a file."""
