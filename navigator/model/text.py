"""The instruction tokenizer, and the text encoder: a pretrained BERT-like model followed by a bidirectional LSTM."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from tokenizers import Tokenizer
from torch import Tensor, nn

from gsvln.navigator.batches import gather_rows
from gsvln.navigator.config import ModelConfig
from gsvln.navigator.data.episodes import Episode
from gsvln.navigator.data.mirroring import OPPOSITE_SIDES
from gsvln.navigator.model.packing import round_up_size
from gsvln.shared.errors import UserError

MAX_TOKENS = 512  # BERT's limit, and twice the length of R4R's longest instruction
PADDING = 0
LSTM_OUTPUT_SCALE = 4.0  # An LSTM's outputs are small at initialization.


class InstructionTokenizer:
    """BERT's uncased WordPiece tokenizer, without truncation.

    Args:
        directory: The text encoder's directory, which contains tokenizer.json.
    """

    def __init__(self, directory: Path) -> None:
        self._path = directory / "tokenizer.json"

    @cached_property
    def tokenizer(self) -> Tokenizer:
        """Load the underlying Hugging Face tokenizer."""
        tokenizer = Tokenizer.from_file(str(self._path))
        tokenizer.no_padding()
        tokenizer.no_truncation()  # MiniLM's file would truncate R4R's instructions at 128 tokens.
        return tokenizer

    @cached_property
    def mask_id(self) -> int:
        """Return the id of [MASK], the highest id of a special token."""
        return self.tokenizer.get_vocab()["[MASK]"]

    @cached_property
    def mirrored_ids(self) -> Int[Tensor, " vocabulary"]:
        """Return the id that replaces every token id in a horizontal flip. "leftmost" is "left" and "##most"."""
        vocabulary = self.tokenizer.get_vocab()
        mirrored_ids = torch.arange(len(vocabulary))
        for side, opposite_side in OPPOSITE_SIDES.items():
            mirrored_ids[vocabulary[side]] = vocabulary[opposite_side]
        return mirrored_ids

    def encode_batch(self, episodes: Sequence[Episode]) -> Int[Tensor, "episode word"]:
        """Return the padded token ids of the instructions of `episodes`."""
        return self.pad_ids([self.encode_episode(episode) for episode in episodes])

    def pad_ids(self, sequences: Sequence[Sequence[int]]) -> Int[Tensor, "episode word"]:
        """Pad `sequences` of token ids to a common bucketed length."""
        length = min(round_up_size(max(map(len, sequences))), MAX_TOKENS)
        return torch.tensor([[*token_ids, *[PADDING] * (length - len(token_ids))] for token_ids in sequences])

    def encode_episode(self, episode: Episode) -> Sequence[int]:
        """Return the token ids of the instruction of `episode`."""
        return self.encode_text(episode.instruction, episode.id)

    def encode_text(self, text: str | Sequence[int], name: str) -> Sequence[int]:
        """Return the token ids of `text`, which may already be ids. `name` identifies the instruction in errors."""
        token_ids = self.tokenizer.encode(text).ids if isinstance(text, str) else list(text)
        if not 0 < len(token_ids) <= MAX_TOKENS:
            raise UserError(
                f"instruction {name} has {len(token_ids)} tokens, and the limit is {MAX_TOKENS}. Shorten it."
            )
        return token_ids

    def decode_instruction(self, episode: Episode) -> str:
        """Return the instruction of `episode` as text, decoding it if its file held only token ids."""
        instruction = episode.instruction
        return instruction if isinstance(instruction, str) else self.tokenizer.decode(instruction.tolist())

    def validate_episodes(self, episodes: Iterable[Episode], source: str) -> None:
        """Raise `UserError` before a job starts if an instruction in `episodes`, from `source`, cannot be encoded."""
        cls_id = self.tokenizer.token_to_id("[CLS]")
        vocabulary_size = len(self.mirrored_ids)
        for episode in episodes:
            instruction = episode.instruction
            if not isinstance(instruction, str) and (instruction[0] != cls_id or max(instruction) >= vocabulary_size):
                raise UserError(
                    f"instruction {episode.id} of {source} has token ids that are not BERT's, which begin with "
                    f"{cls_id} and stay below {vocabulary_size}: its first is {instruction[0]} and its highest "
                    f"{max(instruction)}. Give its text, or encode it with bert-base-uncased."
                )
            # A token has at least one character, so a shorter text fits beside [CLS] and [SEP].
            if len(instruction) > MAX_TOKENS - 2:
                self.encode_episode(episode)


@dataclass(frozen=True)
class TextBatch:
    """A padded batch of encoded instructions. Token 0 is [CLS]."""

    ids: Int[Tensor, "episode word"]
    words: Float[Tensor, "episode word width"]  # the contextual embedding of every token
    valid: Bool[Tensor, "episode word"]  # False for padding


class TextEncoder(nn.Module):
    """The first `config.text_layers` layers of a BERT-like model, projected to `config.width`, and a BiLSTM.

    Args:
        directory: The directory of the model's configuration and, if `pretrained`, its weights.
        config: The architecture.
        pretrained: Whether to load the weights, or to initialize them randomly.
    """

    def __init__(self, directory: Path, config: ModelConfig, pretrained: bool) -> None:
        super().__init__()
        self.bert = _load_bert(directory, config.text_layers, pretrained)
        self.project = nn.Sequential(nn.Linear(self.bert.config.hidden_size, config.width), nn.LayerNorm(config.width))
        # The two directions of the BiLSTM. Word order matters more in an instruction than in BERT's training text.
        self.onwards = nn.LSTM(config.width, config.width // 2, batch_first=True)
        self.backwards = nn.LSTM(config.width, config.width // 2, batch_first=True)
        self.dropout = nn.Dropout(config.dropout)
        self.norm = nn.LayerNorm(config.width)

    @property
    def word_vectors(self) -> Float[Tensor, "vocabulary hidden"]:
        """Return BERT's frozen input embeddings."""
        return self.bert.embeddings.word_embeddings.weight

    def forward(self, token_ids: Int[Tensor, "episode word"]) -> TextBatch:
        """Encode the padded `token_ids`."""
        valid = token_ids != PADDING
        hidden_states = self.bert(token_ids, attention_mask=valid).last_hidden_state  # [episode word hidden]
        embeds = self.dropout(self.project(hidden_states).float())  # [episode word width]
        lstm_outputs = run_bidirectional_lstm(self.onwards, self.backwards, embeds, valid)
        return TextBatch(token_ids, self.norm(embeds + LSTM_OUTPUT_SCALE * lstm_outputs), valid)


def run_bidirectional_lstm(
    forward_lstm: nn.LSTM,
    backward_lstm: nn.LSTM,
    inputs: Float[Tensor, "row item width"],
    valid: Bool[Tensor, "row item"],
) -> Float[Tensor, "row item width"]:
    """Run two LSTMs over right-padded `inputs` in opposite directions, in float32, and concatenate their outputs.

    Padding, which `valid` marks False, affects neither. Unlike a packed sequence, this needs no lengths on the CPU.
    """
    length = valid.shape[1]
    reversed_indices = (valid.sum(1, keepdim=True) - 1 - torch.arange(length, device=valid.device)) % length
    with torch.autocast(valid.device.type, enabled=False):
        forward_outputs, _ = forward_lstm(inputs)
        backward_outputs, _ = backward_lstm(gather_rows(inputs, reversed_indices))
        return torch.cat([forward_outputs, gather_rows(backward_outputs, reversed_indices)], -1)


def _load_bert(directory: Path, layer_count: int, pretrained: bool) -> Any:
    """Load the embeddings and the first `layer_count` layers of the model in `directory`, without dropout."""
    import transformers

    transformers.logging.set_verbosity_error()  # It would warn about the layers that are dropped on purpose.
    transformers.logging.disable_progress_bar()
    bert_config = transformers.BertConfig.from_pretrained(
        directory,
        num_hidden_layers=layer_count,
        hidden_dropout_prob=0.0,
        attention_probs_dropout_prob=0.0,
        attn_implementation="eager",  # see KeyValueCache.compute_attention
    )
    bert: Any
    if pretrained:
        # By default, transformers would download kernels from the Hub at the first step on a GPU.
        bert, loading_info = transformers.BertModel.from_pretrained(
            directory, config=bert_config, add_pooling_layer=False, output_loading_info=True, use_kernels=False
        )
        if loading_info["missing_keys"]:
            missing_key = min(loading_info["missing_keys"])
            raise UserError(f"{directory} lacks {missing_key}. Check the model and --model.text-layers.")
    else:
        bert = transformers.BertModel(bert_config, add_pooling_layer=False)
    # Frozen, so that words absent from the training set keep their relation to the others.
    bert.embeddings.word_embeddings.requires_grad_(False)
    for layer in bert.encoder.layer:
        layer.attention.self.key.bias.requires_grad_(False)  # The softmax is invariant to it.
    return bert
