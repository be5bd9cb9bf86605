//! A small HTTP/1 server with limits on connections, request size and waiting.

use std::{
    cmp::Reverse,
    convert::Infallible,
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use anyhow::{Result, anyhow};
use bytes::Bytes;
use http_body_util::{BodyExt, Full, combinators::UnsyncBoxBody};
use hyper::{
    Method, StatusCode, body::Incoming, header::CONTENT_TYPE, server::conn::http1,
    service::service_fn,
};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpListener,
    task::AbortHandle,
};

use crate::api::sends_queries;

/// The most connections that are served at a time. A further one takes the place of another.
const MAX_CONNECTIONS: usize = 64;
/// The most bytes of a request's line and headers. No request has a body.
const MAX_REQUEST: usize = 64 << 10;
/// How long a client may take to send its request's line and headers.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);

pub type Request = hyper::Request<Incoming>;
pub type Response = hyper::Response<UnsyncBoxBody<Bytes, Infallible>>;

/// Binds `address`. An error names `flag`, with which the operator can choose another.
pub fn listen(address: SocketAddr, flag: &str) -> Result<TcpListener> {
    let bound = std::net::TcpListener::bind(address).or_else(|error| {
        // `[::]` stands for every address, so on a node without IPv6 it falls back to `0.0.0.0`.
        if address.ip() == Ipv6Addr::UNSPECIFIED && error.kind() != io::ErrorKind::AddrInUse {
            std::net::TcpListener::bind((Ipv4Addr::UNSPECIFIED, address.port()))
        } else {
            Err(error)
        }
    });
    let listener = bound.map_err(|error| match error.kind() {
        io::ErrorKind::AddrInUse => anyhow!(
            "port {} is in use, perhaps by another whydns agent; choose another with {flag}",
            address.port()
        ),
        _ => anyhow!("cannot listen on {address} ({flag}): {error}"),
    })?;
    listener.set_nonblocking(true)?;
    Ok(TcpListener::from_std(listener)?)
}

/// A connection that is being served.
struct Caller {
    address: IpAddr,
    has_asked: Arc<AtomicBool>,
    task: AbortHandle,
}

/// Closes one connection if there is no room for another. It is one of the address that has the
/// most, so that a pod which holds connections open cannot keep the kubelet or Prometheus out.
fn make_room(callers: &mut Vec<Caller>) {
    callers.retain(|caller| !caller.task.is_finished());
    if callers.len() < MAX_CONNECTIONS {
        return;
    }
    let claim_to_stay = |&at: &usize| {
        let caller = &callers[at];
        let held = callers.iter().filter(|other| other.address == caller.address).count();
        (Reverse(held), caller.has_asked.load(Ordering::Relaxed), at)
    };
    if let Some(weakest) = (0..callers.len()).min_by_key(claim_to_stay) {
        callers.remove(weakest).task.abort();
    }
}

/// Answers requests with `handle`. It never returns.
pub async fn serve<F>(listener: TcpListener, handle: impl Fn(Request) -> F + Clone + Send + 'static)
where
    F: Future<Output = Response> + Send + 'static,
{
    let mut callers = Vec::new();
    loop {
        let Ok((stream, peer)) = listener.accept().await else {
            // The likely cause is a lack of file descriptors, so retrying at once would only spin.
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        make_room(&mut callers);
        let _ = stream.set_nodelay(true);
        let handle = handle.clone();
        let has_asked = Arc::new(AtomicBool::new(false));
        let asked = has_asked.clone();
        let task = tokio::spawn(serve_connection(stream, move |request| {
            asked.store(true, Ordering::Relaxed);
            handle(request)
        }));
        callers.push(Caller { address: peer.ip(), has_asked, task: task.abort_handle() });
    }
}

/// Answers one connection's request with `handle`, if its method is the one for its route.
pub async fn serve_connection<F: Future<Output = Response>>(
    stream: impl AsyncRead + AsyncWrite + Unpin,
    handle: impl Fn(Request) -> F,
) {
    let service = service_fn(move |request: Request| {
        let is_allowed = match *request.method() {
            Method::GET | Method::HEAD => !sends_queries(request.uri().path()),
            Method::POST => sends_queries(request.uri().path()),
            _ => false,
        };
        let response = is_allowed.then(|| handle(request));
        async move {
            Ok::<_, Infallible>(match response {
                Some(response) => response.await,
                None => text(StatusCode::METHOD_NOT_ALLOWED, "that route takes another method"),
            })
        }
    });
    let mut server = http1::Builder::new();
    server
        .timer(TokioTimer::new())
        .header_read_timeout(REQUEST_TIMEOUT)
        .max_buf_size(MAX_REQUEST)
        .keep_alive(false);
    let _ = server.serve_connection(TokioIo::new(stream), service).await;
}

/// Makes a response whose whole body is known.
pub fn respond(status: StatusCode, content_type: &'static str, body: impl Into<Bytes>) -> Response {
    let mut response = Response::new(Full::new(body.into()).boxed_unsync());
    *response.status_mut() = status;
    response
        .headers_mut()
        .insert(CONTENT_TYPE, hyper::header::HeaderValue::from_static(content_type));
    response
}

/// Makes a plain-text response of one line.
pub fn text(status: StatusCode, message: impl std::fmt::Display) -> Response {
    respond(status, "text/plain; charset=utf-8", format!("{message}\n"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn at_the_limit_an_idle_connection_of_the_greediest_address_is_closed() {
        let caller = |host: u8, has_asked: bool| Caller {
            address: [10, 0, 1, host].into(),
            has_asked: Arc::new(has_asked.into()),
            task: tokio::spawn(std::future::pending::<()>()).abort_handle(),
        };
        let mut callers = vec![caller(1, false), caller(2, true), caller(2, false)];
        let oldest_idle = callers[2].task.clone();
        make_room(&mut callers);
        assert_eq!(callers.len(), 3);

        callers.resize_with(MAX_CONNECTIONS, || caller(2, false));
        make_room(&mut callers);
        tokio::task::yield_now().await;
        assert!(oldest_idle.is_finished() && callers.len() == MAX_CONNECTIONS - 1);
    }
}
