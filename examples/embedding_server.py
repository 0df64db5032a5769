"""A small embedding server, whose forked workers share one accelerated model. It needs transformers and Unix.

python examples/embedding_server.py --workers 2
curl -d '["a sentence", "another"]' localhost:8000
"""

import argparse
import json
import os
import signal
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer

import torch
from transformers import AutoModel, AutoTokenizer

import opcost

parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
parser.add_argument(
    "--model", default="sentence-transformers/all-MiniLM-L6-v2", help="a hub name or a folder"
)
parser.add_argument("--port", type=int, default=8000)
parser.add_argument("--workers", type=int, default=2)
parser.add_argument("--threads", type=int, default=1, help="for each worker")
options = parser.parse_args()

tokenizer, model = AutoTokenizer.from_pretrained(options.model), AutoModel.from_pretrained(options.model)


@torch.inference_mode()
def embed(texts):
    """Return the normalised mean of each text's token vectors."""
    tokens = tokenizer(texts, padding=True, truncation=True, return_tensors="pt")
    vectors = model(**tokens).last_hidden_state * tokens["attention_mask"][..., None]
    return torch.nn.functional.normalize(vectors.sum(1))


result = opcost.accelerate(embed, ["An example.", "And another, which is a little longer."], freeze=True)


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        try:
            texts = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))))
        except ValueError:
            texts = None
        if not (isinstance(texts, list) and texts and all(isinstance(text, str) for text in texts)):
            self.send_error(400, "send a JSON list of texts")
            return
        answer = {"embeddings": embed(texts).tolist(), "worker": os.getpid()}
        answer |= {"hits": result.hits, "misses": result.misses}
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())


server, workers = HTTPServer(("127.0.0.1", options.port), Handler), []
for _ in range(options.workers):
    if (worker := os.fork()) == 0:
        torch.set_num_threads(options.threads)
        server.serve_forever()
    workers.append(worker)
signal.signal(signal.SIGTERM, lambda *_: sys.exit())
print(f"Serving on port {server.server_port}", flush=True)
try:
    signal.pause()
finally:
    for worker in workers:
        os.kill(worker, signal.SIGTERM)
        os.waitpid(worker, 0)
