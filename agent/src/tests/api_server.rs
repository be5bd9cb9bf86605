//! A Kubernetes client whose API server is a function, so that no socket is needed.

use std::convert::Infallible;

use hyper::{Request, Response};
use kube::{Client, client::Body};
use serde_json::{Value, json};

/// Makes a client. `answer` gets each request's path with its query, and its body. It returns the
/// response's body, or an HTTP status to fail with.
pub fn client(
    answer: impl Fn(&str, Value) -> Result<Value, u16> + Clone + Send + 'static,
) -> Client {
    let serve = move |request: Request<Body>| {
        let answer = answer.clone();
        async move {
            let url = request.uri().to_string();
            let body = request.into_body().collect_bytes().await.unwrap();
            let (status, body) =
                match answer(&url, serde_json::from_slice(&body).unwrap_or_default()) {
                    Ok(body) => (200, body),
                    Err(code) => {
                        (code, json!({"kind": "Status", "status": "Failure", "code": code}))
                    }
                };
            // A log is plain text.
            let body =
                Body::from(body.as_str().map_or(body.to_string(), String::from).into_bytes());
            Ok::<_, Infallible>(Response::builder().status(status).body(body).unwrap())
        }
    };
    Client::new(tower::service_fn(serve), "default")
}

pub fn list(items: impl IntoIterator<Item = Value>) -> Value {
    json!({"metadata": {}, "items": Vec::from_iter(items)})
}
