"""A repository on a loopback server that answers as the Hugging Face Hub does."""

import json

COMMIT = "0123456789abcdef" * 2 + "01234567"


def serve_repository(server, name, files, *, revisions=("main", COMMIT), **more):
    """`files` has the bytes of each, by its path. Returns the variables that make the server the Hub."""
    description = {"sha": COMMIT, "siblings": [{"rfilename": file} for file in files], **more}
    for revision in revisions:
        server.serve(f"/api/models/{name}/revision/{revision}", json.dumps(description).encode())
    for file, data in files.items():
        server.serve(f"/{name}/resolve/{COMMIT}/{file}", data)
    return {"HF_ENDPOINT": server.address}
