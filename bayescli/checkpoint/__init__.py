"""Checkpoints, from which `--resume` continues a run.

`store` reads and writes the files, `serialisation` converts typed records to and from the stored trees, and `migration`
upgrades the trees of earlier formats.
"""

from bayescli.checkpoint.serialisation import Tree
from bayescli.checkpoint.store import Checkpoint, open_temporary_checkpoint

__all__ = ["Checkpoint", "Tree", "open_temporary_checkpoint"]
