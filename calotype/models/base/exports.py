"""The names of `calotype.models` that need torch."""

# ruff: noqa: F401

from calotype.layers.attention import AttentionLayer
from calotype.layers.batch import ForwardBatch, Segment
from calotype.layers.transformer import Transformer
from calotype.loader.components import Loader
from calotype.loader.weights import Weights
from calotype.models.base.autoencoder import Autoencoder
from calotype.models.base.family import Decoded, NativeFamily, WholeFamily
from calotype.models.base.segment_family import SegmentFamily

PackedBatch = ForwardBatch
