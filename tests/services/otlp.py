"""An OTLP receiver on loopback, which decodes with OpenTelemetry's own protobuf classes."""

import concurrent.futures
import http.server
import threading
from dataclasses import dataclass

from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as traces

from kvwatch.lab.process import HOST

_KINDS = {
    "/v1/traces": traces.ExportTraceServiceRequest,
    "/v1/metrics": ExportMetricsServiceRequest,
    "/v1/logs": ExportLogsServiceRequest,
}
_QUICKLY = ("OTEL_BSP_SCHEDULE_DELAY", "OTEL_BLRP_SCHEDULE_DELAY", "OTEL_METRIC_EXPORT_INTERVAL")


def plain(attributes):
    return {a.key: getattr(a.value, a.value.WhichOneof("value")) for a in attributes}


@dataclass(frozen=True)
class Span:
    trace: str
    id: str
    parent: str
    name: str
    attributes: dict
    resource: dict
    error: str


class Receiver:
    """A context manager. Over gRPC it takes only traces."""

    def __init__(self, protocol="http/protobuf"):
        self.requests = {path: [] for path in _KINDS}
        self.headers = []
        self._protocol = protocol

    def __enter__(self):
        port = self._serve_grpc() if self._protocol == "grpc" else self._serve_http()
        self.env = dict.fromkeys(_QUICKLY, "500") | {"OTEL_EXPORTER_OTLP_PROTOCOL": self._protocol}
        signal = "TRACES_" if self._protocol == "grpc" else ""
        self.env[f"OTEL_EXPORTER_OTLP_{signal}ENDPOINT"] = f"http://{HOST}:{port}"
        return self

    def __exit__(self, *_):
        self._stop()

    def spans(self, trace=None):
        return [
            Span(
                *(span.trace_id.hex(), span.span_id.hex(), span.parent_span_id.hex(), span.name),
                *(plain(span.attributes), plain(batch.resource.attributes), span.status.message),
            )
            for request in list(self.requests["/v1/traces"])
            for batch in request.resource_spans
            for scope in batch.scope_spans
            for span in scope.spans
            if trace in (None, span.trace_id.hex())
        ]

    def logs(self):
        requests = list(self.requests["/v1/logs"])
        scopes = (
            scope for r in requests for batch in r.resource_logs for scope in batch.scope_logs
        )
        return [record for scope in scopes for record in scope.log_records]

    def metrics(self):
        """Of the last export."""
        batches = (batch for r in self.requests["/v1/metrics"][-1:] for batch in r.resource_metrics)
        return {m.name: m for batch in batches for s in batch.scope_metrics for m in s.metrics}

    def everything(self):
        return b"".join(
            r.SerializeToString() for kind in self.requests.values() for r in list(kind)
        )

    def _serve_http(self):
        receiver = self

        class Handler(http.server.BaseHTTPRequestHandler):
            def do_POST(self):
                body = self.rfile.read(int(self.headers["Content-Length"]))
                receiver.headers.append(self.headers)
                receiver.requests[self.path].append(_KINDS[self.path].FromString(body))
                self.send_response(200)
                self.send_header("Content-Length", "0")
                self.end_headers()

            def log_message(self, *_):
                pass

        server = http.server.ThreadingHTTPServer((HOST, 0), Handler)
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        self._stop = lambda: (server.shutdown(), server.server_close())
        return server.server_port

    def _serve_grpc(self):
        import grpc
        from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as service

        received = self.requests["/v1/traces"]

        class Service(service.TraceServiceServicer):
            def Export(self, request, _context):  # noqa: N802
                received.append(request)
                return traces.ExportTraceServiceResponse()

        server = grpc.server(concurrent.futures.ThreadPoolExecutor(1))
        service.add_TraceServiceServicer_to_server(Service(), server)
        port = server.add_insecure_port(f"{HOST}:0")
        server.start()
        self._stop = lambda: server.stop(0).wait()
        return port
