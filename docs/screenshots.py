"""Remakes the manual's pictures from the real program in a pty. It needs the DejaVu fonts."""

from pathlib import Path

from PIL import Image, ImageDraw, ImageFont
from pyte import graphics

from tests.terminal import Terminal

CELL = 9, 18
PAPER, INK = "#15161b", "#d6d7dc"
graphics.TEXT |= {2: "+italics", 22: "-bold"}  # The emulator has no "dim", so italics stand in for it.
SENTENCE = "hf:distilbert/distilgpt2", "-i", "text:The Eiffel Tower is in the city of"
SHOTS = {
    "map": ("cnn", [" ", "2"], ["after stem", "8 tiles"]),
    "tensor": ("gpt", [":", "until blocks.0.mlp.1", "enter"], ["after blocks.0.mlp.1", "GeluBackward"]),
    "graph": ("cnn", ["c", "c", "3"], ["backward is done", "NllLoss"]),
    "training": ("training", ["7", "z", *["left"] * 3, *["down"] * 4], ["blocks.2.down", "× its usual"]),
    "profile": ("gpt", ["c", "$"], ["with its children"]),
    "attention": (SENTENCE, [":", "until *.h.3.attn", "enter", "map attention", "enter"], ["12 tiles"]),
}


def paint(screen):
    width, height = CELL
    fonts = {name: ImageFont.truetype(f"DejaVuSans{name}.ttf", 15) for name in ("Mono", "Mono-Bold", "")}
    image = Image.new("RGB", (screen.columns * width, screen.lines * height), PAPER)
    canvas = ImageDraw.Draw(image)
    for row in range(screen.lines):
        for column in range(screen.columns):
            cell, x, y = screen.buffer[row][column], column * width, row * height
            ink = "#7d808c" if cell.italics else INK if cell.fg == "default" else f"#{cell.fg}"
            paper = PAPER if cell.bg == "default" else f"#{cell.bg}"
            ink, paper = (paper, ink) if cell.reverse else (ink, paper)
            canvas.rectangle((x, y, x + width - 1, y + height - 1), paper)
            if cell.data == "▀":
                canvas.rectangle((x, y, x + width - 1, y + height // 2 - 1), ink)
            elif "▁" <= cell.data <= "█":
                eighths = ord(cell.data) - ord("▁") + 1
                canvas.rectangle((x, y + height - height * eighths // 8, x + width - 1, y + height - 1), ink)
            else:
                font = "" if cell.data >= "⠀" else "Mono-Bold" if cell.bold else "Mono"
                canvas.text((x, y), cell.data, ink, fonts[font])
    return image


def main():
    folder = Path(__file__).with_name("images")
    folder.mkdir(exist_ok=True)
    for name, (sample, keys, texts) in SHOTS.items():
        with Terminal(*(sample if sample is SENTENCE else ("demo", sample)), size=(120, 36)) as terminal:
            terminal.see("fault" if sample == "training" else "paused before").press(*keys).see(*texts)
            terminal.press(*([] if {"z", "$"} & set(keys) else ["escape"])).see("? help")
            if name == "attention":
                terminal.press("2", "w").see("Tower")
            while terminal.read(1):
                pass
            paint(terminal.screen).save(folder / f"{name}.png", optimize=True)
            terminal.press("q", *(["e"] if sample == "training" else [])).ends()


if __name__ == "__main__":
    main()
