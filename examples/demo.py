"""Several prompts and an edit at once on the bundled model: python examples/demo.py [FOLDER]"""

import asyncio
import sys
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw
from tqdm import tqdm

import calotype

# Prompt and steps. The long ones go first, and the short ones still finish first.
SCENES = [
    ("a yellow star on a purple background", 30),
    ("a white triangle on a green background", 24),
    ("a blue square on an orange background", 16),
    ("a red circle on a blue background", 12),
    ("a black star on a white background", 8),
]
EDIT = "make it green"
CELL, CAPTION = 128, 40


def draw_reference() -> Image.Image:
    picture = Image.new("RGB", (4 * CELL, 4 * CELL), (242, 242, 242))
    ImageDraw.Draw(picture).ellipse((110, 130, 430, 450), fill=(220, 45, 45))
    return picture.reduce(4)


async def make(client: calotype.AsyncClient, line: int, prompt: str, **arguments: Any) -> calotype.Result:
    job = await client.submit(prompt, seed=line, **arguments)
    with tqdm(desc=f"{prompt:<40}", position=line, bar_format="{desc}|{bar:30}| {n_fmt}/{total_fmt} steps") as bar:
        async for event in job:
            bar.total = event.total_steps
            bar.update(event.step - bar.n)
    return await job.result()


def contact_sheet(cells: list[tuple[str, Image.Image]]) -> Image.Image:
    sheet = Image.new("RGB", (len(cells) * (CELL + 8) + 8, CELL + CAPTION + 8), "white")
    draw = ImageDraw.Draw(sheet)
    for index, (caption, picture) in enumerate(cells):
        left = 8 + index * (CELL + 8)
        sheet.paste(picture, (left, 8))
        draw.rectangle((left - 1, 7, left + CELL, 8 + CELL), outline="lightgrey")
        draw.text((left, CELL + 13), caption.replace(" on ", "\non "), fill="black")
    return sheet


async def main(folder: Path) -> None:
    reference = draw_reference()
    async with calotype.AsyncClient("demo", on_phase=lambda phase: print(f"  {phase}")) as client:
        scenes = [make(client, line, prompt, num_inference_steps=steps) for line, (prompt, steps) in enumerate(SCENES)]
        results = await asyncio.gather(*scenes, make(client, len(SCENES), EDIT, image=reference))
        forwards = (await client.stats())["forward_passes"]
    for result in results:
        result.save(folder / f"{str(result.prompt).replace(' ', '-')}.png")
    cells = [(str(result.prompt), result.images[0]) for result in results]
    contact_sheet([*cells[:-1], ("(a reference)", reference), cells[-1]]).save(folder / "contact-sheet.png")
    steps = sum(result.settings["num_inference_steps"] for result in results)
    print(f"\n{steps} steps took {forwards} shared forwards. The pictures and contact-sheet.png are in {folder}.")
    print("\nFor a real model, on a GPU:\n")
    print(f'    {Path(sys.executable).with_name("calotype")} generate Qwen/Qwen-Image-2.1 "a red fox in the snow"')


if __name__ == "__main__":
    asyncio.run(main(Path(sys.argv[1] if len(sys.argv) > 1 else "out/demo")))
