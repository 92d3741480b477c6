from pathlib import Path

ROOT = Path(__file__).parents[1]
DATA = ROOT / "tests" / "data"
FORMAT_1 = DATA / "format-1"
FORMAT_2 = DATA / "format-2"
FORMAT_3 = DATA / "format-3"
