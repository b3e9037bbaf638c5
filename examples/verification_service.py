"""A small face verification service. It runs in the light install, without torch.

    python examples/verification_service.py model.onnx --far 1e-4
    curl localhost:8000 -F first=@anna.jpg -F second=@unknown.jpg

Store thresholds in the model with `svface eval verify --store-thresholds`, or give --threshold. The service
has no authentication, so it listens on this machine only.
"""

import argparse
import json
from email import message_from_bytes, policy
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np

import svface

MAX_BYTES = 32 << 20

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("model")
parser.add_argument("--far", type=float, help="the false-accept rate; by default the stored one")
parser.add_argument("--threshold", type=float, help="the cosine above which two faces match")
parser.add_argument("--port", type=int, default=8000)
arguments = parser.parse_args()
recognizer = svface.Recognizer(arguments.model)
threshold = recognizer.threshold(arguments.far) if arguments.threshold is None else arguments.threshold


def embedding_of(photo: bytes) -> np.ndarray:
    if not (faces := recognizer.faces(photo)):
        raise svface.NoFace("A photo shows no face.")
    if faces[0].poor:  # such faces match each other, whoever they are
        raise svface.PoorFace(f"Undecided: {faces[0].poor}.")
    return faces[0].embedding


class Handler(BaseHTTPRequestHandler):
    timeout = 30

    def do_POST(self) -> None:
        try:
            cosine = float(np.dot(*map(embedding_of, self.photos())))
        except svface.InputError as error:  # which includes NoFace and PoorFace
            self.answer(HTTPStatus.UNPROCESSABLE_ENTITY, {"error": str(error)})
        else:
            self.answer(HTTPStatus.OK, {"cosine": cosine, "same": cosine > threshold})

    def photos(self) -> list[bytes]:
        length = self.headers.get("Content-Length", "")
        if not length.isdecimal() or int(length) > MAX_BYTES:
            raise svface.InputError(f"Send at most {MAX_BYTES >> 20} MiB, with a Content-Length.")
        header = f"Content-Type: {self.headers['Content-Type']}\r\n\r\n".encode()
        form = message_from_bytes(header + self.rfile.read(int(length)), policy=policy.HTTP)
        photos = [part.get_payload(decode=True) for part in form.iter_parts()]
        if len(photos) != 2:
            raise svface.InputError("Send two photos as multipart/form-data.")
        return photos

    def answer(self, status: HTTPStatus, body: dict[str, object]) -> None:
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())


HTTPServer(("127.0.0.1", arguments.port), Handler).serve_forever()
