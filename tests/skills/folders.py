def write_skill(folder, text=None):
    folder.mkdir(parents=True)
    text = text or f"---\nname: {folder.name}\ndescription: About {folder.name}.\n---\nDo it.\n"
    (folder / "SKILL.md").write_bytes(text if isinstance(text, bytes) else text.encode())
    return folder
