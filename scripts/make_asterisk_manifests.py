"""Write train, dev and test manifests for Debian's Asterisk prompts: real telephone speech.

apt-get install asterisk-core-sounds-it asterisk-core-sounds-it-wav
python scripts/make_asterisk_manifests.py it OUTPUT_DIRECTORY
"""

import argparse
import gzip
import json
import re
import zlib
from collections.abc import Iterator
from pathlib import Path

from recipe.text.normalization import normalize

VOICES = {"en": "en_US_f_Allison", "it": "it_IT_m_Carlo"}
DIGIT_NAMES = {
    "en": "zero one two three four five six seven eight nine".split(),
    "it": "zero uno due tre quattro cinque sei sette otto nove".split(),
}
# An annotation, a symbol or a number whose spoken form the transcript does not give.
NON_VERBATIM = re.compile(r"[][()<>*#@/]|\d[\w.]*\d|\d[^\W\d]|[^\W\d]\d")
SPLITS_BY_HASH = ["train"] * 14 + ["dev"] * 3 + ["test"] * 3


def read_prompts(root: Path, language: str) -> Iterator[tuple[Path, str]]:
    listing = f"usr/share/doc/asterisk-core-sounds-{language}/core-sounds-{language}.txt.gz"
    for line in gzip.decompress((root / listing).read_bytes()).decode("utf-8-sig").splitlines():
        name, _, text = line.partition(":")
        path = root / "usr/share/asterisk/sounds" / VOICES[language] / f"{name}.wav"
        if text.strip() and not NON_VERBATIM.search(text) and path.exists():
            text = re.sub(r"\d", lambda digit: DIGIT_NAMES[language][int(digit[0])], text)
            yield path, normalize(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("language", choices=VOICES)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("--root", type=Path, default="/", help="where the packages are unpacked")
    options = parser.parse_args()
    lines: dict[str, list[str]] = {split: [] for split in SPLITS_BY_HASH}
    for path, text in read_prompts(options.root.absolute(), options.language):
        # By text, so that a sentence with several recordings is in one split.
        split = SPLITS_BY_HASH[zlib.crc32(text.encode()) % len(SPLITS_BY_HASH)]
        lines[split].append(json.dumps({"audio_filepath": str(path), "text": text}) + "\n")
    options.output_directory.mkdir(parents=True, exist_ok=True)
    for split, split_lines in lines.items():
        (options.output_directory / f"{split}.jsonl").write_text("".join(split_lines))


if __name__ == "__main__":
    main()
