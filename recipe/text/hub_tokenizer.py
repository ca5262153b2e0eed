"""Rebuild the SentencePiece model from which a Hugging Face `tokenizer.json` was converted."""

import base64
from typing import Any


def convert_to_sentencepiece(description: dict[str, Any], token_count: int) -> bytes:
    """Return a model of the first `token_count` ids of a BPE `description`.

    SentencePiece merges the pair with the highest score first, so a piece's score is minus its id.
    """
    from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]

    bpe, model = description["model"], ModelProto()
    if bpe["type"] != "BPE":
        raise ValueError(f"the tokenizer's type is {bpe['type']}, not BPE")
    added_pieces = {token["id"]: token["content"] for token in description["added_tokens"]}
    pieces = {token: piece for piece, token in bpe["vocab"].items()} | added_pieces
    for token in range(token_count):
        piece = model.pieces.add(piece=pieces[token], score=-token)
        if pieces[token] == bpe["unk_token"]:
            piece.type, model.trainer_spec.unk_id = piece.UNKNOWN, token
        elif token in added_pieces:
            piece.type = piece.USER_DEFINED
    model.trainer_spec.model_type = model.trainer_spec.BPE
    model.trainer_spec.bos_id = model.trainer_spec.eos_id = -1
    normalizer = description.get("normalizer") or {}
    for step in normalizer.get("normalizers", [normalizer]):
        if character_map := step.get("precompiled_charsmap"):
            model.normalizer_spec.precompiled_charsmap = base64.b64decode(character_map)
    return model.SerializeToString()
