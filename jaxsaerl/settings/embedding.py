"""Settings of the embedding."""

from dataclasses import dataclass
from typing import Literal

from jaxsaerl.settings.fields import Settings

EmbeddingName = Literal["behaviour", "autoencoder", "random", "none"]
DecodingName = Literal["subspace", "candidate", "literal"]


@dataclass(frozen=True, kw_only=True)
class EmbeddingSettings(Settings):
    """The embedding."""

    embedding: EmbeddingName | None = None
    """How a policy becomes the code that the surrogate reads. With none, its weights are its code.
    By default random for fuzzy, and otherwise behaviour. Or your own, as module:function."""
    decoding: DecodingName | None = None
    """Where the search moves. By default a random subspace for the random embedding and for
    strategies that hold a D by D matrix, and otherwise all the weights."""
    code_size: int = 100
    """Dimensions of a random or learned code (the paper's d)."""
    code_bound: float = 0.1
    """ncs in a subspace: codes stay within this of 0."""
    phase: int = 30
    """Subspace: generations before the anchors move and the matrix is drawn again."""
    probes: int = 96
    """Visited states on which behaviour is read."""
    refresh: int = 10
    """Generations between new probe states, or new training of the autoencoder."""
