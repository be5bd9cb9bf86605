//! The ConfigMap of kube-dns, which GKE uses and CoreDNS does not.

use serde::{Deserialize, Serialize};

use super::{Audit, objects::Named};
use crate::model::{
    Level, Reading, Risk,
    container::Written,
    kubernetes::{ApiObject, Scope},
};

#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
struct KubeDnsMap {
    metadata: Named,
    data: KubeDnsSettings,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
struct KubeDnsSettings {
    stub_domains: Option<IsJson>,
    upstream_nameservers: Option<IsJson>,
}

#[derive(Clone, Copy, Deserialize, Serialize)]
#[serde(from = "Written<bool>")]
struct IsJson(bool);

impl From<Written<bool>> for IsJson {
    fn from(setting: Written<bool>) -> Self {
        match setting {
            Written::Text(text) => Self(
                text.trim().is_empty() || serde_json::from_str::<serde_json::Value>(&text).is_ok(),
            ),
            Written::Kept(is_json) => Self(is_json),
        }
    }
}

impl ApiObject for KubeDnsMap {
    const RESOURCE: &str = "v1/configmaps";
}

pub fn settings(audit: &mut Audit<'_>) -> Reading<()> {
    let reviews = audit.reviews();
    let Some(KubeDnsMap { metadata, data }) = audit.reader.get(Scope::ClusterDns, "kube-dns")?
    else {
        return Ok(());
    };
    let settings = Vec::from_iter(data.stub_domains.into_iter().chain(data.upstream_nameservers));
    let (level, message, fix) = if settings.is_empty() {
        return Ok(());
    } else if !audit.search.is_of_files && !reviews?.is_empty() {
        (
            Level::Medium,
            "The ConfigMap kube-dns has stub domains or upstreams, but cluster DNS is CoreDNS, which does not read it",
            "Move them into the Corefile as `forward` lines, and take them out of that ConfigMap",
        )
    } else if settings.iter().any(|it| !it.0) {
        (
            Level::High,
            "`stubDomains` or `upstreamNameservers` in the ConfigMap kube-dns is not JSON, so kube-dns refuses it and those names do not resolve",
            "Write it as JSON, with double quotes and no comma at the end",
        )
    } else {
        return Ok(());
    };
    audit
        .risks
        .push(Risk::new("kube_dns_config", level, message, fix).at(metadata.source.as_ref()));
    Ok(())
}
