//! Authenticates requests to the agent's API. A request is let in only if a Kubernetes TokenReview
//! says that its token belongs to the readers' service account.

use std::time::Duration;

use hyper::{StatusCode, header::AUTHORIZATION};
use k8s_openapi::api::authentication::v1::{TokenReview, TokenReviewSpec};
use kube::{Api, Client, api::PostParams};
use tokio::sync::Mutex;

use super::http::{Request, Response, text};
use crate::protocol::{api::AUDIENCE, kubernetes};

/// How long a refusal delays the next review. Reviews run one at a time, so a neighbour on the node
/// cannot use the agent to flood the API server.
const REFUSAL_DELAY: Duration = Duration::from_millis(100);
/// How long a request waits for its review, including the wait for its turn.
const REVIEW_TIMEOUT: Duration = Duration::from_secs(8);

/// The check that every request to the API must pass.
pub struct Gate {
    /// The API for reviews, behind the lock that makes them take turns.
    reviews: Mutex<Api<TokenReview>>,
    /// The user name of the one service account that may read.
    reader: String,
}

impl Gate {
    /// Makes a gate that admits the service account `account` in `namespace`.
    pub fn new(client: Client, namespace: &str, account: &str) -> Self {
        Self {
            reviews: Mutex::new(Api::all(client)),
            reader: format!("system:serviceaccount:{namespace}:{account}"),
        }
    }

    /// Returns the response that turns `request` away, or `None` if it may come in.
    pub async fn refusal(&self, request: &Request) -> Option<Response> {
        let token = request
            .headers()
            .get(AUTHORIZATION)
            .and_then(|value| value.to_str().ok()?.strip_prefix("Bearer "));
        let Some(token) = token.filter(|token| !token.is_empty()) else {
            return Some(text(
                StatusCode::UNAUTHORIZED,
                "a token is needed; use the whydns command",
            ));
        };
        let verdict = tokio::time::timeout(REVIEW_TIMEOUT, self.review(token)).await;
        verdict.unwrap_or_else(|_| {
            Some(text(
                StatusCode::SERVICE_UNAVAILABLE,
                "the agent cannot have the token checked: the API server does not answer it",
            ))
        })
    }

    /// Has the API server check `token`, and returns the refusal if there is one.
    async fn review(&self, token: &str) -> Option<Response> {
        let spec =
            TokenReviewSpec { audiences: Some(vec![AUDIENCE.into()]), token: Some(token.into()) };
        let review = TokenReview { spec, ..TokenReview::default() };
        let reviews = self.reviews.lock().await;
        let refusal = match reviews.create(&PostParams::default(), &review).await {
            Ok(TokenReview { status: Some(status), .. })
                if status.authenticated == Some(true)
                    && status.audiences.iter().flatten().any(|audience| audience == AUDIENCE) =>
            {
                if status.user.and_then(|user| user.username).as_ref() == Some(&self.reader) {
                    return None;
                }
                text(StatusCode::FORBIDDEN, format!("only {} may read", self.reader))
            }
            Ok(_) => text(StatusCode::UNAUTHORIZED, "Kubernetes does not vouch for this token"),
            Err(error) => {
                let why = kubernetes::explain(&error, "create tokenreviews");
                text(
                    StatusCode::SERVICE_UNAVAILABLE,
                    format!("the agent cannot have the token checked: {why}"),
                )
            }
        };
        // The lock is still held, so this delays the next review too.
        tokio::time::sleep(REFUSAL_DELAY).await;
        Some(refusal)
    }
}
