//! The ways in which a pod can be named on the command line.

use std::str::FromStr;

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;

use super::object_name;
use crate::kubernetes::view::pods::workload;

/// A pod as it was typed: `POD` or `KIND/NAME`, each with or without `NAMESPACE/` in front.
#[derive(Clone, Debug)]
pub struct PodRef {
    /// What it can mean, with the likeliest first. A namespace may be called `jobs`, so `jobs/x` has
    /// two meanings.
    pub meanings: Vec<PodChoice>,
}

#[derive(Clone, Debug, Eq, PartialEq)]
pub struct PodChoice {
    pub namespace: Option<String>,
    pub kind: OwnerKind,
    pub name: String,
}

/// What a name is the name of. The spellings are those that kubectl takes.
#[derive(Clone, Copy, Debug, Eq, PartialEq, strum::EnumString, strum::Display)]
pub enum OwnerKind {
    #[strum(to_string = "pod", serialize = "pods", serialize = "po")]
    Pod,
    #[strum(to_string = "deployment", serialize = "deployments", serialize = "deploy")]
    Deployment,
    #[strum(to_string = "statefulset", serialize = "statefulsets", serialize = "sts")]
    StatefulSet,
    #[strum(to_string = "daemonset", serialize = "daemonsets", serialize = "ds")]
    DaemonSet,
    #[strum(to_string = "replicaset", serialize = "replicasets", serialize = "rs")]
    ReplicaSet,
    #[strum(to_string = "job", serialize = "jobs")]
    Job,
    #[strum(to_string = "cronjob", serialize = "cronjobs", serialize = "cj")]
    CronJob,
}

/// Reads a kind, with or without the group that `kubectl get -o name` adds to it.
fn kind(word: &str) -> Option<OwnerKind> {
    word.trim_end_matches(".apps").trim_end_matches(".batch").parse().ok()
}

/// Checks that `text` names a pod or a workload, and returns it without spaces and in lower case.
pub fn pod_text(text: &str) -> Result<String, String> {
    text.parse::<PodRef>().map(|_| text.split_whitespace().collect::<String>().to_ascii_lowercase())
}

impl FromStr for PodRef {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let parts: Vec<_> = text.split('/').map(object_name).collect::<Result<_, _>>()?;
        let choice = |namespace: Option<&String>, kind, name: &String| PodChoice {
            namespace: namespace.cloned(),
            kind,
            name: name.clone(),
        };
        let meanings = match &parts[..] {
            [name] => vec![choice(None, OwnerKind::Pod, name)],
            [first, name] => {
                let of_a_kind = kind(first).map(|kind| choice(None, kind, name));
                let in_a_namespace = choice(Some(first), OwnerKind::Pod, name);
                [in_a_namespace].into_iter().chain(of_a_kind).collect()
            }
            [namespace, word, name] if let Some(kind) = kind(word) => {
                vec![choice(Some(namespace), kind, name)]
            }
            _ => {
                return Err("expected POD, NAMESPACE/POD, or a workload such as deploy/NAME".into());
            }
        };
        Ok(Self { meanings })
    }
}

impl PodChoice {
    /// Whether `pod`, which is in the right namespace, is this pod or one of this workload's.
    pub fn matches(&self, pod: &Pod) -> bool {
        let owner = pod.owner_references().iter().find(|owner| owner.controller == Some(true));
        let is_owned_by = |kind| owner.is_some_and(|it| it.kind == kind && it.name == self.name);
        // A Deployment and a CronJob own their pods through an object with a longer name.
        let is_owned_through = |kind| {
            owner.is_some_and(|it| it.kind == kind && it.name != self.name)
                && workload(pod) == self.name
        };
        match self.kind {
            OwnerKind::Pod => pod.name_any() == self.name,
            OwnerKind::Deployment => is_owned_through("ReplicaSet"),
            OwnerKind::CronJob => is_owned_through("Job"),
            OwnerKind::StatefulSet => is_owned_by("StatefulSet"),
            OwnerKind::DaemonSet => is_owned_by("DaemonSet"),
            OwnerKind::ReplicaSet => is_owned_by("ReplicaSet"),
            OwnerKind::Job => is_owned_by("Job"),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    fn meanings(text: &str) -> Vec<String> {
        let meanings = text.parse::<PodRef>().unwrap().meanings;
        let spelt = |it: PodChoice| {
            format!("{} {} {}", it.namespace.unwrap_or("-".into()), it.kind, it.name)
        };
        meanings.into_iter().map(spelt).collect()
    }

    #[test]
    fn a_namespace_that_is_spelt_like_a_kind_still_comes_first() {
        assert_eq!(meanings(" API-1 "), ["- pod api-1"]);
        assert_eq!(meanings("shop/api-1"), ["shop pod api-1"]);
        assert_eq!(meanings("jobs/backup"), ["jobs pod backup", "- job backup"]);
        assert_eq!(meanings("Deployment.apps/api")[1], "- deployment api");
        assert_eq!(meanings("shop/sts/db"), ["shop statefulset db"]);
        for flawed in ["", "shop/", "a/b/c", "a/pod/b/c", "api?x=1"] {
            assert!(flawed.parse::<PodRef>().is_err(), "{flawed}");
        }
    }

    #[test]
    fn a_workload_matches_only_its_own_pods() {
        let owners = json!([{"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": "api-7d9", "uid": "1", "controller": true}]);
        let metadata = json!({"name": "api-7d9-x", "labels": {"pod-template-hash": "7d9"}, "ownerReferences": owners});
        let pod = from_value(json!({"metadata": metadata})).unwrap();
        let matches = |text: &str| text.parse::<PodRef>().unwrap().meanings[1].matches(&pod);
        assert!(matches("deploy/api") && matches("rs/api-7d9") && matches("po/api-7d9-x"));
        assert!(!matches("deploy/api-7d9") && !matches("sts/api") && !matches("rs/api"));
    }
}
