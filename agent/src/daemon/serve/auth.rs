//! Lets a request in only if Kubernetes vouches for its token.

use std::time::Duration;

use hyper::{StatusCode, header::AUTHORIZATION};
use k8s_openapi::api::authentication::v1::{TokenReview, TokenReviewSpec};
use kube::{Api, Client, api::PostParams};
use tokio::sync::Mutex;

use super::http::{Request, Response, text};
use crate::protocol::{api::AUDIENCE, kubernetes};

/// Reviews run one at a time, and a refusal delays the next, so that a neighbour on the node cannot
/// flood the API server through us.
const PENALTY: Duration = Duration::from_millis(100);
const PATIENCE: Duration = Duration::from_secs(8);

pub struct Gate {
    reviews: Mutex<Api<TokenReview>>,
    reader: String,
}

impl Gate {
    pub fn new(client: Client, namespace: &str, account: &str) -> Self {
        Self {
            reviews: Mutex::new(Api::all(client)),
            reader: format!("system:serviceaccount:{namespace}:{account}"),
        }
    }

    /// The response that turns `request` away, unless it may come in.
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
        let verdict = tokio::time::timeout(PATIENCE, self.review(token)).await;
        verdict.unwrap_or_else(|_| {
            Some(text(
                StatusCode::SERVICE_UNAVAILABLE,
                "the agent cannot have the token checked: the API server does not answer it",
            ))
        })
    }

    async fn review(&self, token: &str) -> Option<Response> {
        let spec =
            TokenReviewSpec { audiences: Some(vec![AUDIENCE.into()]), token: Some(token.into()) };
        let reviews = self.reviews.lock().await;
        let refusal = match reviews
            .create(&PostParams::default(), &TokenReview { spec, ..TokenReview::default() })
            .await
        {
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
        tokio::time::sleep(PENALTY).await;
        Some(refusal)
    }
}
