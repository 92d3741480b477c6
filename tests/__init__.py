from pathlib import Path

FORMAT_1 = Path(__file__).with_name("data") / "format-1"
