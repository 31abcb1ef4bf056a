"""Generate, edit and stream with the official `openai` package.

calotype serve demo --http
python examples/openai_client.py out/openai
"""

import argparse
import base64
import os
from pathlib import Path

from openai import OpenAI

parser = argparse.ArgumentParser(description="Generate, edit and stream through `calotype serve --http`.")
parser.add_argument("folder", type=Path, help="where the pictures go")
parser.add_argument("--base-url", default="http://127.0.0.1:8000/v1")
parser.add_argument("--prompt", default="a red circle")
parser.add_argument("--edit", default="make it blue")
options = parser.parse_args()


def save(name: str, b64_json: str) -> Path:
    path = options.folder / name
    path.write_bytes(base64.b64decode(b64_json))
    print(path)
    return path


options.folder.mkdir(parents=True, exist_ok=True)
# The package insists on a key. A server that has none ignores it.
client = OpenAI(base_url=options.base_url, api_key=os.environ.get("CALOTYPE_API_KEY", "none"))
model = client.models.list().data[0].id

made = client.images.generate(model=model, prompt=options.prompt, extra_body={"seed": 0})
original = save("generated.png", made.data[0].b64_json)

edited = client.images.edit(model=model, image=original, prompt=options.edit, extra_body={"seed": 0})
save("edited.png", edited.data[0].b64_json)

stream = client.images.generate(
    model=model, prompt=options.prompt, stream=True, partial_images=2, extra_body={"seed": 0}
)
for event in stream:
    is_partial = event.type == "image_generation.partial_image"
    save(f"partial-{event.partial_image_index}.png" if is_partial else "streamed.png", event.b64_json)
