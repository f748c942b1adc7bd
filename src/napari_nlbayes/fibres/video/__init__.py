"""Analysis of videos: motion, contact, tracks, mosaics and super-resolution."""
