"""Messages to the user. They go through the `recipe` logger, and by default to standard error."""

import logging
import os
import sys
import warnings
from functools import cache

from tqdm import tqdm

RANK_VARIABLES = ("RANK", "LOCAL_RANK", "SLURM_PROCID")
PREFIXES = {logging.INFO: "note", logging.WARNING: "warning"}
# Advice about choices that this recipe makes on purpose.
SUPPRESSED_WARNINGS = (
    ".*This DataLoader will create .* worker processes",
    ".*`srun` command is available",
    "It is recommended to use `self.log",  # logged values are already global
    ".*treespec.*LeafSpec",
    "Found .* module.s. in eval mode",
    ".*no `val_dataloader`",
    "Total length of `list` across ranks is zero",  # no dev set
    ".*recommended to use `Trainer.devices=1",
    "CUDA initialization",  # `select_default_device` reports the cause
)


class _ConsoleHandler(logging.Handler):
    """Writes one prefixed line, without breaking a progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        tqdm.write(f"{PREFIXES.get(record.levelno, 'error')}: {record.getMessage()}", sys.stderr)


logger = logging.getLogger("recipe")
logger.setLevel(logging.INFO)
logger.addHandler(_ConsoleHandler())
logger.propagate = False


def suppress_library_logs() -> None:
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    for message in SUPPRESSED_WARNINGS:
        warnings.filterwarnings("ignore", message)


def log_notice(message: str) -> None:
    """Report a decision about the user's data, on rank 0 only."""
    if next(filter(None, map(os.environ.get, RANK_VARIABLES)), "0") == "0":
        logger.info(message)


@cache
def log_notice_once(message: str) -> None:
    """For a notice about finding a split's files, which one command may do several times."""
    log_notice(message)
