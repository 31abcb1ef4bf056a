"""The library that programs use. It loads torch only if they pass or ask for torch tensors."""

from calotype.client.async_client import AsyncClient
from calotype.client.client import Client
from calotype.client.job import AsyncJob, Job
from calotype.client.progress import Event
from calotype.client.result import Result, Trajectory
from calotype.ipc.messages import ModelInfo

__all__ = ["AsyncClient", "AsyncJob", "Client", "Event", "Job", "ModelInfo", "Result", "Trajectory"]
