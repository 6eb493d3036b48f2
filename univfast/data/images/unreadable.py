"""Go on past images that cannot be read, without decoding the others twice to find them."""

from PIL import Image

from univfast.data.images.decoding import AnyImage, LazyImage, read_image


class Attempt(LazyImage):
    """Reads as the image does. If that fails, it keeps the `error`, and reads as a blank."""

    __slots__ = ("error", "image")

    def __init__(self, image: AnyImage) -> None:
        self.image = image
        self.error: ValueError | None = None

    def read(self) -> Image.Image:
        try:
            return read_image(self.image)
        except ValueError as error:
            self.error = ValueError(str(error))  # Its traceback would hold on to the file's bytes.
            return Image.new("RGB", (1, 1))
