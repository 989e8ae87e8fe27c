"""The policy's recurrent state and its outputs."""

from collections.abc import Callable
from dataclasses import dataclass, field

from jaxtyping import Float, Int, Shaped
from torch import Tensor

from gsvln.navigator.model.attention import KeyValueCache
from gsvln.navigator.model.text import TextBatch


@dataclass(frozen=True)
class PolicyState:
    """The state of a batch of episodes. Each step writes its entries once, and later steps read them.

    Index 0 of a `1+step` axis is the initial state. An `action_id` axis is indexed by `compute_action_id`.
    """

    text: TextBatch
    instruction: KeyValueCache
    word_indices: Int[Tensor, "episode word"] | None  # the `WordIndex` entry of each instruction token
    feature_mask: Float[Tensor, "episode width"]  # multipliers of feature dropout, constant over an episode
    mirror_sign: Float[Tensor, " episode"]  # −1 under horizontal flip, otherwise 1
    hidden_states: Float[Tensor, "episode 1+step width"]  # the progress tracker's hidden states
    word_attention: Float[Tensor, "episode 1+step word"]  # its attention over the instruction
    candidate_embeds: Float[Tensor, "episode action_id width"]  # local actions before cross-modal encoding
    node_embeds: Float[Tensor, "episode action_id width"]  # and after it: the input of the global branch
    local_scores: Float[Tensor, "episode action_id"]  # the output of the local branch


@dataclass(frozen=True)
class AttentionWeights:
    """The attribution of a prediction to words and instances."""

    words: Float[Tensor, "row word"]
    instances: Float[Tensor, "row action instance"]  # zero if the policy reads no instances
    matched_words: Int[Tensor, "row instance"]  # the position of the word that best matches each instance, or −1


@dataclass(frozen=True)
class PolicyOutput:
    """A policy's prediction for each row. Action 0 is STOP, and action 1 + s moves to slot s of the map."""

    logits: Float[Tensor, "row 1+slot"]  # −inf for actions that are not allowed
    object_logits: Float[Tensor, "row object"] | None = None  # REVERIE only
    extras: dict[str, Shaped[Tensor, "row ..."]] = field(default_factory=dict)  # for custom losses
    word_attention: Float[Tensor, "row word"] | None = None  # for reports

    # The decomposition of the logits that reports show for gsvln's own policy.
    local_scores: dict[str, Float[Tensor, "row 1+candidate"]] | None = None  # under "2d" and the name of each level
    local_weight: Float[Tensor, " row"] | None = None  # logits = local_weight · sum of the local scores + global scores
    global_scores: Float[Tensor, "row 1+slot"] | None = None  # the global branch's term of the logits
    compute_attention_weights: Callable[[], AttentionWeights] | None = None  # lazy, because only attribution needs it


def lookup_actions(
    table: Float[Tensor, "episode action_id *dims"], episodes: Int[Tensor, " token"], action_ids: Int[Tensor, " token"]
) -> Float[Tensor, "token *dims"]:
    """Return `table[episodes, action_ids]`, with a faster backward pass than advanced indexing has."""
    return table.flatten(0, 1).index_select(0, episodes * table.shape[1] + action_ids)
