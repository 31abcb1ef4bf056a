"""Messages, sockets, child processes and tensor handles. Torch is imported only when a torch tensor is moved."""

from calotype.handle import TensorHandle
from calotype.ipc.tensors import export, read

__all__ = ["TensorHandle", "export", "read"]
