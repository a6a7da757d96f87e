"""Rate-limited HTTP services on loopback, which count and refuse as the real ones are documented to."""

import json
import math
import threading
import time
from collections import defaultdict, namedtuple
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

Request = namedtuple("Request", "method path headers body")
Answered = namedtuple("Answered", "time status request")


class Api:
    """Serves while its ``with`` block lasts. :meth:`answer` runs for one request at a time."""

    def __init__(self):
        self.log = []
        lock, api = threading.Lock(), self

        class Handler(BaseHTTPRequestHandler):
            protocol_version = "HTTP/1.1"
            disable_nagle_algorithm = True

            def serve(self):
                request = Request(self.command, self.path, self.headers, self.read_body())
                with lock:
                    status, headers = api.answer(request, now := time.time())
                    api.log.append(Answered(now, status, request))
                self.send_response(status)
                for name, value in {**headers, "Content-Length": 2}.items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(b"{}")

            def read_body(self):
                if self.headers["Transfer-Encoding"] != "chunked":
                    return self.rfile.read(int(self.headers.get("Content-Length", 0)))
                body = b""
                while chunk := self.rfile.read(int(self.rfile.readline(), 16) + 2)[:-2]:
                    body += chunk
                return body

            do_GET = do_POST = do_PUT = serve

            def log_message(self, *_):
                pass

        class Server(ThreadingHTTPServer):
            request_queue_size = 128

            def handle_error(self, *_):  # a client has closed a connection whose response it did not want
                pass

        self._server = Server(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}/"

    def answer(self, request, now):
        """The status and the headers."""
        raise NotImplementedError

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()


class Scripted(Api):
    """Gives the responses in turn, and then 200."""

    def __init__(self, *responses):
        super().__init__()
        self.responses = list(responses)

    def answer(self, request, now):
        return self.responses.pop(0) if self.responses else (200, {})


class GitHub(Api):
    """A fixed window for each token, which ends at a whole Unix second. Over it, 403 or 429 with nothing remaining."""

    def __init__(self, limit, window):
        super().__init__()
        self.limit, self.window, self.used = limit, window, defaultdict(int)

    def answer(self, request, now):
        reset = (int(now) // self.window + 1) * self.window
        self.used[account := (request.headers["Authorization"], reset)] += 1
        used = min(self.used[account], self.limit)
        status = 200 if self.used[account] <= self.limit else (403, 429)[self.used[account] % 2]
        figures = {
            "limit": self.limit,
            "remaining": self.limit - used,
            "used": used,
            "reset": reset,
            "resource": "core",
        }
        return status, {f"x-ratelimit-{name}": value for name, value in figures.items()}


class Bucket:
    """Holds up to ``size``, and drains steadily."""

    def __init__(self, size, drains_in):
        self.size, self.rate, self.level, self.time = size, size / drains_in, 0, 0

    def wait_for(self, amount, now):
        self.level, self.time = max(0, self.level - (now - self.time) * self.rate), now
        return max(0, self.level + amount - self.size) / self.rate


class Shopify(Api):
    """A leaky bucket of 40 for each shop, which drains by 2 a second. Over it, 429 with a fractional Retry-After."""

    def __init__(self):
        super().__init__()
        self.buckets = defaultdict(lambda: Bucket(40, 20))

    def answer(self, request, now):
        bucket = self.buckets[request.headers["X-Shopify-Access-Token"]]
        if bucket.wait_for(1, now):
            return 429, {"X-Shopify-Shop-Api-Call-Limit": "40/40", "Retry-After": "2.0"}
        bucket.level += 1
        return 200, {"X-Shopify-Shop-Api-Call-Limit": f"{math.ceil(bucket.level)}/40"}


class OpenAI(Api):
    """Requests and tokens, which come back steadily. A reset is the time until all are back, as in ``1m2.5s``."""

    def __init__(self, requests, tokens, window):
        super().__init__()
        self.buckets = {"requests": Bucket(requests, window), "tokens": Bucket(tokens, window)}

    @staticmethod
    def tokens(request):
        return len(request.body) // 4 + json.loads(request.body)["max_tokens"]

    def answer(self, request, now):
        cost, headers = {"requests": 1, "tokens": self.tokens(request)}, {}
        refused = max(bucket.wait_for(cost[name], now) for name, bucket in self.buckets.items())
        for name, bucket in self.buckets.items():
            bucket.level += 0 if refused else cost[name]
            minutes, ms = divmod(math.ceil(bucket.level / bucket.rate * 1000), 60_000)
            reset = f"{minutes}m{ms / 1000:g}s" if minutes else f"{ms / 1000:g}s" if ms >= 1000 else f"{ms}ms"
            figures = {"limit": bucket.size, "remaining": int(bucket.size - bucket.level), "reset": reset}
            headers |= {f"x-ratelimit-{figure}-{name}": value for figure, value in figures.items()}
        return 429 if refused else 200, headers
