"""The shop's HTTP API. Run it with `uvicorn shop.web:api`."""

from collections.abc import Awaitable, Callable

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from opentelemetry import propagate, trace

from shop import app
from shop.messages import PlaceOrder
from stampbus import CorrelationStamp, EncodeError, TransportError
from stampbus.asgi import RequestIdMiddleware, create_lifespan

tracer = trace.get_tracer("shop.web")


api = FastAPI(title="Shop", lifespan=create_lifespan(app))
api.add_middleware(RequestIdMiddleware)


@api.middleware("http")
async def trace_request(request: Request, call_next: Callable[[Request], Awaitable[Response]]) -> Response:
    """Every message that the request dispatches joins this span."""
    with tracer.start_as_current_span("HTTP", propagate.extract(request.headers), trace.SpanKind.SERVER) as span:
        response = await call_next(request)
        if route := request.scope.get("route"):
            span.update_name(f"{request.method} {route.path}")
    return response


@api.exception_handler(TransportError)
async def handle_transport_error(request: Request, error: TransportError) -> Response:
    return JSONResponse({"error": "Please try again", "may_have_been_placed": error.outcome_unknown}, 503)


@api.exception_handler(EncodeError)
async def handle_encode_error(request: Request, error: EncodeError) -> Response:
    return JSONResponse({"error": str(error)}, 422)


@api.post("/orders", status_code=202)
async def place_order(order: PlaceOrder) -> dict[str, str | None]:
    envelope = await app.adispatch(order)
    span = trace.get_current_span().get_span_context()
    return {
        "correlation_id": envelope.all(CorrelationStamp)[-1].id,
        "trace_id": trace.format_trace_id(span.trace_id) if span.is_valid else None,
    }
