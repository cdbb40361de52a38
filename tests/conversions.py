"""What the converter's tests share."""


def contents(folder, pattern="*"):
    return {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob(pattern) if file.is_file()}


def write_calibration_text(folder):
    path = folder / "text.txt"
    path.write_text("The quick brown fox 잠겼다.\nIt jumps over 3.12 lazy dogs.\n" * 25, encoding="utf-8")
    return path
