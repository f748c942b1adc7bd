import av


def write_video(path, frames, codec, pixel_format):
    """Write 8-bit RGB frames, 20 to a second."""
    with av.open(str(path), "w") as file:
        stream = file.add_stream(codec, 20)
        stream.height, stream.width, stream.pix_fmt = *frames.shape[1:3], pixel_format
        for frame in frames:
            file.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))
        file.mux(stream.encode())
