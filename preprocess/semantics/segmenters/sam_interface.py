"""The interface through which the prompting loop runs either generation of SAM."""

from typing import Protocol

from jaxtyping import Float, Int
from torch import Tensor

ImageEmbeddings = list[Float[Tensor, "image ..."]]
"""The image encoder's output, with a tensor for every feature level."""

DecodedMasks = tuple[Int[Tensor, " selected"], Float[Tensor, "selected 3"], Float[Tensor, "selected 3 side side"]]
"""The indices of the selected prompts, and the predicted IoU and logits of their three masks."""


class SamModel(Protocol):
    """SAM's image encoder and mask decoder, for prompts of a single foreground point."""

    image_size: int

    def encode_images(self, images: Float[Tensor, "image 3 size size"]) -> ImageEmbeddings:
        """Run the image encoder on `images`, which are RGB in [0, 1] with a side of `image_size`."""

    def decode_masks(
        self,
        embeddings: ImageEmbeddings,
        image_indices: Int[Tensor, " prompt"],
        points: Float[Tensor, "prompt 2"],
        min_quality: float,
    ) -> DecodedMasks:
        """Predict three masks for every point prompt.

        Args:
            embeddings: The output of `encode_images`.
            image_indices: The image that every prompt refers to.
            points: The x and y coordinates of every prompt, in [0, 1].
            min_quality: A prompt is selected if the predicted IoU of its best mask exceeds this threshold.

        Returns:
            The indices of the selected prompts, and the predicted IoU and logits of their masks.
        """
