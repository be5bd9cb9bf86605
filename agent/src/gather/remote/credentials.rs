//! Gets the credentials that come from a plugin or from OIDC, once, and again only when they expire.
//!
//! kube can do both. But it runs a plugin three times to make one client, and it does not save a
//! rotated OIDC refresh token, which would log the operator's kubectl out.

use std::{
    io::{self, IsTerminal},
    process::{Command, Stdio},
    sync::{Arc, Mutex, PoisonError},
};

use anyhow::{Context, Result, anyhow, ensure};
use data_encoding::{BASE64, BASE64URL_NOPAD};
use hyper::header::{AUTHORIZATION, HeaderName, HeaderValue};
use jiff::{SignedDuration, Timestamp};
use kube::config::{AuthInfo, ExecConfig, ExecInteractiveMode};
use serde::Deserialize;
use serde_json::{Value, json};

use super::ClusterOptions;

/// How long before its end a token is renewed, which is also the least time between two attempts.
const MARGIN: SignedDuration = SignedDuration::from_secs(10);

/// The `status` of an ExecCredential.
#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Grant {
    token: Option<String>,
    expiration_timestamp: Option<Timestamp>,
    client_certificate_data: Option<String>,
    client_key_data: Option<String>,
}

enum Issuer {
    Plugin(Box<ExecConfig>),
    Oidc(ClusterOptions),
}

#[derive(Clone)]
pub struct Renewable(Arc<(Issuer, Mutex<Grant>)>);

impl Renewable {
    /// Takes a plugin or an OIDC provider out of `user`, if it has one. A certificate that the plugin
    /// gives is put in its place.
    pub fn take_from(user: &mut AuthInfo, options: &ClusterOptions) -> Result<Option<Self>> {
        let has_token = user.token.is_some() || user.token_file.is_some();
        let issuer = if user.auth_provider.take_if(|provider| provider.name == "oidc").is_some() {
            Issuer::Oidc(options.clone())
        } else if let Some(plugin) = user.exec.take()
            && !has_token
        {
            Issuer::Plugin(Box::new(plugin))
        } else {
            return Ok(None);
        };
        let grant = issuer.issue()?;
        if let Some((certificate, key)) =
            grant.client_certificate_data.as_ref().zip(grant.client_key_data.as_ref())
        {
            user.client_certificate_data = Some(BASE64.encode(certificate.as_bytes()));
            user.client_key_data = Some(secrecy::SecretString::from(BASE64.encode(key.as_bytes())));
        }
        Ok(Some(Self(Arc::new((issuer, Mutex::new(grant))))))
    }

    /// The header for the next request, if the credentials are a token.
    pub fn header(&self) -> Option<(HeaderName, HeaderValue)> {
        let (issuer, grant) = &*self.0;
        let mut grant = grant.lock().unwrap_or_else(PoisonError::into_inner);
        if grant.token.is_some() && grant.has_expired() {
            match issuer.issue() {
                Ok(new) => *grant = new,
                Err(error) => tracing::warn!("{error:#}"),
            }
            let earliest = Timestamp::now() + MARGIN * 2;
            grant.expiration_timestamp = grant.expiration_timestamp.map(|end| end.max(earliest));
        }
        let mut value =
            HeaderValue::try_from(format!("Bearer {}", grant.token.as_ref()?.trim())).ok()?;
        value.set_sensitive(true);
        Some((AUTHORIZATION, value))
    }
}

impl Grant {
    fn has_expired(&self) -> bool {
        self.expiration_timestamp.is_some_and(|end| end.duration_since(Timestamp::now()) < MARGIN)
    }
}

impl Issuer {
    fn issue(&self) -> Result<Grant> {
        match self {
            Self::Plugin(plugin) => run_plugin(plugin),
            Self::Oidc(options) => refresh_oidc(options),
        }
    }
}

/// Runs a credential plugin. What it has to say goes straight to standard error.
fn run_plugin(plugin: &ExecConfig) -> Result<Grant> {
    let program = plugin.command.as_deref().context("the kubeconfig's exec has no command")?;
    let is_interactive =
        plugin.interactive_mode != Some(ExecInteractiveMode::Never) && io::stdin().is_terminal();
    let mut spec = json!({"interactive": is_interactive});
    if plugin.provide_cluster_info {
        spec["cluster"] = json!(plugin.cluster);
    }
    let request = json!({"apiVersion": plugin.api_version, "kind": "ExecCredential", "spec": spec});
    let variables =
        plugin.env.iter().flatten().filter_map(|it| it.get("name").zip(it.get("value")));
    let mut command = Command::new(program);
    command
        .args(plugin.args.iter().flatten())
        .envs(variables)
        .env("KUBERNETES_EXEC_INFO", request.to_string());
    command
        .stdin(if is_interactive { Stdio::inherit() } else { Stdio::null() })
        .stderr(Stdio::inherit());
    let output = command.output().map_err(|error| {
        let hint = plugin.install_hint.as_ref().map(|hint| format!("\n{hint}")).unwrap_or_default();
        anyhow!("cannot run the kubeconfig's credential plugin {program}: {error}{hint}")
    })?;
    ensure!(
        output.status.success(),
        "the kubeconfig's credential plugin {program} failed ({})",
        output.status
    );
    // A parser's error could quote the output, which may be a secret.
    let answer = serde_json::from_slice::<Value>(&output.stdout).ok();
    let grant = answer.and_then(|answer| Grant::deserialize(&answer["status"]).ok());
    grant
        .with_context(|| format!("the credential plugin {program} did not print an ExecCredential"))
}

/// Returns the kubeconfig's OIDC token. If that has expired, kubectl is first made to refresh and save it.
fn refresh_oidc(options: &ClusterOptions) -> Result<Grant> {
    let saved = saved_oidc(options)?;
    if saved.token.is_some() && !saved.has_expired() {
        return Ok(saved);
    }
    let mut kubectl = Command::new("kubectl");
    kubectl.args(options.for_kubectl()).args(["get", "--raw", "/version", "--request-timeout=15s"]);
    let output = kubectl
        .output()
        .context("the OIDC token has expired, and kubectl cannot be run to refresh it")?;
    let fresh = saved_oidc(options)?;
    ensure!(
        fresh.token != saved.token,
        "the OIDC token has expired, and kubectl could not refresh it: {}",
        String::from_utf8_lossy(&output.stderr).trim()
    );
    Ok(fresh)
}

fn saved_oidc(options: &ClusterOptions) -> Result<Grant> {
    let token = options.read_user()?.auth_provider.and_then(|mut it| it.config.remove("id-token"));
    let expiry = |token: &String| {
        let claims = BASE64URL_NOPAD.decode(token.split('.').nth(1)?.as_bytes()).ok()?;
        Timestamp::from_second(serde_json::from_slice::<Value>(&claims).ok()?["exp"].as_i64()?).ok()
    };
    Ok(Grant { expiration_timestamp: token.as_ref().and_then(expiry), token, ..Grant::default() })
}
