"""A small Linen project: a leaf, its parent in another file, and a caller."""

BLOCK = '''\
import flax.linen as nn


class Block(nn.Module):
    """A café-sized block."""

    width: int

    @nn.compact
    def __call__(self, x):
        return nn.relu(nn.Dense(self.width)(x))
'''
NET = """\
import flax.linen as nn

from block import Block


class Net(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(2)(Block(4)(x))
"""
TRAIN = """\
from net import Net

model = Net()
"""
FILES = {"block.py": BLOCK, "net.py": NET, "train.py": TRAIN}
