"""Receives OTLP, over HTTP and gRPC, and decodes it with the protocol's own definitions."""

import contextlib
import http.server
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as messages
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as service


def attributes(holder):
    def plain(value):
        content = getattr(value, value.WhichOneof("value"))
        return list(map(plain, content.values)) if value.HasField("array_value") else content

    return {entry.key: plain(entry.value) for entry in holder.attributes}


class Collector:
    def __init__(self):
        self.batches = []

    @property
    def spans(self):
        return [s for batch in self.batches for scope in batch.scope_spans for s in scope.spans]

    def trace(self, trace_id):
        return [span for span in self.spans if span.trace_id.hex() == trace_id]

    def Export(self, request, _=None):
        self.batches += request.resource_spans
        return messages.ExportTraceServiceResponse()

    @contextlib.contextmanager
    def over_http(self, address="127.0.0.1"):
        export = self.Export

        class Handler(http.server.BaseHTTPRequestHandler):
            def do_POST(self):
                assert self.path == "/v1/traces"
                body = self.rfile.read(int(self.headers["Content-Length"]))
                export(messages.ExportTraceServiceRequest.FromString(body))
                self.send_response(200)
                self.end_headers()

        with http.server.HTTPServer((address, 0), Handler) as server:
            threading.Thread(target=server.serve_forever, daemon=True).start()
            yield f"http://{address}:{server.server_port}"
            server.shutdown()

    @contextlib.contextmanager
    def over_grpc(self):
        server = grpc.server(ThreadPoolExecutor(1))
        service.add_TraceServiceServicer_to_server(self, server)
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        yield f"http://127.0.0.1:{port}"
        server.stop(None).wait()
