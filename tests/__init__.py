from pathlib import Path

FORMAT_1 = Path(__file__).with_name("data") / "format-1"
FORMAT_2 = FORMAT_1.with_name("format-2")
