//! Explains a failed request to the API server in an operator's words.

use kube::{Error, client::UpgradeConnectionError};

/// The HTTP status that the API server answered with, if it answered.
pub fn status(error: &Error) -> Option<u16> {
    match error {
        Error::Api(status) => Some(status.code),
        Error::UpgradeConnection(UpgradeConnectionError::ProtocolSwitch(code)) => {
            Some(code.as_u16())
        }
        _ => None,
    }
}

/// Why an attempt to `act` ("list pods") failed.
pub fn explain(error: &Error, act: &str) -> String {
    let mut cause: &dyn std::error::Error = error;
    while let Some(deeper) = cause.source() {
        cause = deeper;
    }
    match (status(error), error) {
        (Some(401), _) => "the API server answers 401 Unauthorized: it can be reached, so this is not DNS, but it does not accept these \
             credentials. On EKS, check the access entry or aws-auth mapping of their IAM role"
            .into(),
        (Some(403), _) => format!("the API server answers 403 Forbidden: it can be reached, so this is not DNS, but RBAC gives no permission to {act}"),
        (Some(code), Error::Api(status)) => format!("the API server answers {code} to an attempt to {act}: {}", status.message),
        (Some(code), _) => format!("the API server answers {code} to an attempt to {act}"),
        (None, Error::Auth(_)) => format!("cannot get credentials for the API server: {cause}"),
        (None, _) => format!("cannot reach the API server: {cause}"),
    }
}
