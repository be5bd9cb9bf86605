//! Works out which Service a name was meant for. Only the result enters the evidence, and not the list
//! of all Services.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use whydns_core::wire::dns::is_public_name;

/// The most other namespaces that are listed for a Service's name.
const MAX_ELSEWHERE: usize = 8;

/// Every Service in the cluster, as its namespace and its name.
pub type ServiceDirectory = BTreeSet<(String, String)>;

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct ServiceName {
    /// The one pod of a headless Service that was meant, if any was.
    pub host: Option<String>,
    pub service: String,
    pub namespace: String,
    /// The namespaces that have a Service of that name. The one that was meant comes first.
    pub namespaces: Vec<String>,
    /// The namespace and the name of the Service whose name is nearest, if one is a likely slip.
    pub nearest: Option<(String, String)>,
    /// Whether the name could as well be a public one, as `vendor.dev` could beside a namespace `dev`.
    #[serde(default)]
    pub may_be_public: bool,
    /// Whether only the Services of the asker's own namespace could be read.
    #[serde(default)]
    pub is_only_at_home: bool,
}

impl ServiceName {
    /// The Service that a pod in the namespace `home` meant by `name`, if it meant one.
    pub fn find(name: &str, home: &str, directory: &ServiceDirectory) -> Option<Self> {
        let (labels, has_svc) = Self::labels_of(name)?;
        let exists =
            |namespace: &str, name: &str| directory.contains(&(namespace.into(), name.into()));
        // Without `svc`, a name such as example.com must not be taken for a Service in the namespace com.
        let is_namespace = |typed: &str, service: &str| {
            has_svc
                || directory.iter().any(|(namespace, name)| {
                    namespace == typed || (name == service && is_near(namespace, typed))
                })
        };
        let (host, service, namespace) = match labels[..] {
            [service] => (None, service, home),
            [host, service] if !has_svc && exists(home, service) && !exists(service, host) => {
                (Some(host), service, home)
            }
            [service, namespace] if is_namespace(namespace, service) => (None, service, namespace),
            // A member of a StatefulSet, whose Service is in another namespace.
            [host, service]
                if is_a_member(host) && directory.iter().any(|(_, name)| name == service) =>
            {
                (Some(host), service, home)
            }
            [host, service, namespace] if is_namespace(namespace, service) => {
                (Some(host), service, namespace)
            }
            _ => return None,
        };
        // A namespace can be named like a top-level domain, and `svc` is a label of some public names.
        let may_be_public = is_public_name(name);
        if may_be_public
            && !exists(namespace, service)
            && (has_svc || host.is_some_and(|host| !is_a_member(host)))
        {
            return None;
        }

        let mut namespaces: Vec<_> = directory
            .iter()
            .filter(|(_, name)| name == service)
            .map(|(it, _)| it.clone())
            .collect();
        namespaces.sort_by_key(|it| it != namespace);
        namespaces.truncate(MAX_ELSEWHERE);
        let near = directory.iter().filter(|(_, name)| is_near(name, service));
        let nearest = near.min_by_key(|(place, name)| {
            (strsim::damerau_levenshtein(name, service), place != namespace)
        });
        Some(Self {
            host: host.map(Into::into),
            service: service.into(),
            namespace: namespace.into(),
            namespaces,
            nearest: nearest.cloned(),
            may_be_public,
            is_only_at_home: false,
        })
    }

    /// The same if `directory` has only the Services of `home`, which say nothing about other namespaces.
    pub fn find_at_home(name: &str, home: &str, directory: &ServiceDirectory) -> Option<Self> {
        let meant = Self::find(name, home, directory).filter(|it| it.namespace == home)?;
        Some(Self { is_only_at_home: true, ..meant })
    }

    /// The labels before any `svc` and whether there is one, if `name` has the form of a Service's.
    pub fn labels_of(name: &str) -> Option<(Vec<&str>, bool)> {
        let mut labels: Vec<_> = name.split('.').collect();
        let svc_at = labels.iter().skip(2).position(|label| *label == "svc").map(|at| at + 2);
        labels.truncate(svc_at.unwrap_or(labels.len()));
        let is_valid = labels
            .iter()
            .all(|label| label.bytes().all(|it| it.is_ascii_alphanumeric() || it == b'-'));
        (is_valid && labels.len() <= 3).then_some((labels, svc_at.is_some()))
    }

    pub fn exists(&self) -> bool {
        self.namespaces.first() == Some(&self.namespace)
    }
}

fn is_a_member(host: &str) -> bool {
    host.rsplit_once('-').is_some_and(|(_, ordinal)| ordinal.parse::<u32>().is_ok())
}

/// Whether one of two names could be a slip for the other.
fn is_near(first: &str, second: &str) -> bool {
    strsim::damerau_levenshtein(first, second) <= (first.len().min(second.len()) / 4).min(2)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_names_that_can_be_meant_for_a_service_are_compared() {
        let all = [
            ("bank", "ledger"),
            ("shop", "db"),
            ("shop", "example"),
            ("shop", "payments"),
            ("dev", "tools"),
        ];
        let directory = all.map(|(namespace, name)| (namespace.into(), name.into())).into();
        let meant = |name| {
            let it = ServiceName::find(name, "shop", &directory)?;
            Some(format!("{}/{}/{}", it.host.as_deref().unwrap_or("-"), it.service, it.namespace))
        };
        for (name, expected) in [
            ("ledger", "-/ledger/shop"),
            ("ledger.shop", "-/ledger/shop"),
            ("ledger.bnak", "-/ledger/bnak"),
            ("x.new.svc.cluster.local", "-/x/new"),
            ("db-0.db", "db-0/db/shop"),
            ("tools.dev", "-/tools/dev"),
            ("web.tools.dev", "web/tools/dev"),
            ("db-0.db.shop.svc", "db-0/db/shop"),
        ] {
            assert_eq!(meant(name).as_deref(), Some(expected));
        }
        for name in [
            "api.vendor.dev",
            "a.b.svc.example.com",
            "example.com",
            "www.example.com",
            "a.b.c.d",
            "a\\032b",
            "a,b=c",
        ] {
            assert_eq!(meant(name), None, "{name}");
        }
    }
}
