"""A transcript that grows. An update groups only the tokens after its last complete word."""

from recipe.inference.words import Token, Transcription, Word, group_words, is_unspaced


def _find_last_word(tokens: list[Token]) -> int:
    """Return the index of the token that starts the last word, or of the space before it."""
    for index in range(len(tokens) - 1, 0, -1):
        text, previous_text = tokens[index].text, tokens[index - 1].text
        if text.startswith(" ") or (is_unspaced(text[:1]) and previous_text.strip()):
            return index
    return 0


def _append_words(text: str, words: list[Word]) -> str:
    suffix = "".join(" " * word.has_leading_space + word.word for word in words)
    return text + suffix if text else suffix.lstrip()


class PartialTranscript:
    def __init__(self, path: str) -> None:
        self.result = Transcription(path)  # replaced by each update, never modified
        self.final_text = ""
        self.complete_text = ""
        self.complete_words: list[Word] = []
        self.open_tokens: list[Token] = []  # final, but the next token may extend their word

    def _group_tokens(self, tokens: list[Token]) -> list[Word]:
        """Group the tokens that follow `complete_words`."""
        words = group_words(tokens)
        if words and self.complete_words and not tokens[0].text.startswith(" "):
            words[0] = words[0]._replace(has_leading_space=False)
        return words

    def update(self, final_tokens: list[Token], pending: list[Token], seconds: float) -> None:
        """Append `final_tokens`, and replace the `pending` tokens that follow them."""
        tokens = self.open_tokens + final_tokens
        index = _find_last_word(tokens)
        new_words, self.open_tokens = self._group_tokens(tokens[:index]), tokens[index:]
        self.complete_words += new_words
        self.complete_text = _append_words(self.complete_text, new_words)
        self.final_text = _append_words(self.complete_text, self._group_tokens(self.open_tokens))
        last_words = self._group_tokens(self.open_tokens + pending)
        text = _append_words(self.complete_text, last_words)
        self.result = Transcription(
            self.result.path, text, seconds, self.complete_words + last_words
        )
