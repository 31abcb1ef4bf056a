"""transformers' processors without their video part, which is the only one that needs torchvision."""

import inspect
from typing import Any


def takes_video(stock: Any) -> bool:
    return "video_processor" in inspect.signature(stock.__init__).parameters


def without_video(processor: Any) -> Any:
    """A subclass of the same name. transformers loads and checks the parts that a constructor names."""

    def construct(self: Any, image_processor: Any = None, tokenizer: Any = None, chat_template: Any = None) -> None:
        processor.__init__(self, image_processor, tokenizer, chat_template=chat_template)

    return type(processor.__name__, (processor,), {"__init__": construct, "__module__": processor.__module__})
