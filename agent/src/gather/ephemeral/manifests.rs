//! The objects that `--ephemeral` and `--unprivileged` create.

use anyhow::Result;
use k8s_openapi::api::{batch::v1::Job, core::v1::Pod};
use kube::{Resource, ResourceExt};
use serde_json::{Value, from_value, json};
use whydns_diagnose::model::kubernetes::Labels;

use super::{EphemeralOptions, random_hex};
use crate::api::{NAME_LABEL, PROBE_POD, briefing};

/// The value of the name label. Installed agents have another, so no other command asks these.
const TEMPORARY: &str = "whydns-temporary";
/// The label that has the Job's name. It is whydns's own, because a twin has all the labels of another pod.
const INSTANCE_LABEL: &str = "whydns/temporary";
/// The memory that an agent may use, which includes the binary in its volume.
const MEMORY_LIMIT: &str = "512Mi";
const NOBODY: u64 = 65534;

/// All that one command's objects have in common.
pub struct Blueprint {
    pub namespace: String,
    /// The name of the Job, with which the pods' names begin.
    pub name: String,
    pub image: String,
    image_pull_secret: Option<String>,
    priority_class: Option<String>,
    pub agent_arguments: Vec<String>,
    /// Whether each node also gets an idle pod, from whose network namespace it probes.
    pub has_companions: bool,
}

impl Blueprint {
    pub fn new(
        namespace: String,
        options: &EphemeralOptions,
        has_companions: bool,
    ) -> Result<Self> {
        Ok(Self {
            namespace,
            name: format!("whydns-{}", random_hex::<4>()?),
            image: options.image.clone(),
            image_pull_secret: options.image_pull_secret.clone(),
            priority_class: options.priority_class.clone(),
            agent_arguments: options.agent_arg.clone(),
            has_companions,
        })
    }

    /// The label selector for these objects and no others.
    pub fn selector(&self) -> String {
        format!("{INSTANCE_LABEL}={}", self.name)
    }

    /// A Job that runs nothing, and deletes itself after `lease` seconds.
    pub fn anchor(&self, lease: u64) -> Result<Job> {
        Ok(from_value(json!({
            "metadata": {"name": self.name, "labels": self.labels(TEMPORARY)},
            "spec": {
                "parallelism": 0,
                "activeDeadlineSeconds": lease,
                "ttlSecondsAfterFinished": 0,
                "template": {"spec": self.idle_spec()},
            },
        }))?)
    }

    /// The agent's pod for `node`, which is the command's node number `index`.
    pub fn agent(&self, index: usize, node: &str) -> Result<Pod> {
        let mut arguments = vec![briefing::COMMAND.to_owned(), format!("--node-name={node}")];
        arguments.extend(self.agent_arguments.iter().cloned());
        let mut spec = self.receiving_spec(&arguments);
        spec["containers"][0]["securityContext"] = json!({"privileged": true, "runAsUser": 0});
        spec["hostNetwork"] = json!(true);
        spec["hostPID"] = json!(true);
        spec["priorityClassName"] = json!(self.priority_class);
        spec["dnsPolicy"] = json!("Default");
        self.pod(&format!("agent-{index}"), TEMPORARY, node, spec)
    }

    /// The spec of a pod that receives whydns, and runs it with these arguments.
    fn receiving_spec(&self, arguments: &[String]) -> Value {
        let mut spec = self.spec(json!({
            "name": "agent",
            "command": ["sh", "-c", include_str!("receive.sh"), "sh"],
            "args": arguments,
            // Standard input closes when the command goes, and that ends the agent.
            "stdinOnce": true,
            "volumeMounts": [{"name": "binary", "mountPath": "/whydns"}],
        }));
        // A volume in memory works on a node whose disk is full, or is mounted noexec.
        spec["volumes"] = json!([{"name": "binary", "emptyDir": {"medium": "Memory"}}]);
        spec
    }

    /// A pod beside `original` with the usual DNS settings. It ends at once, with its machine's architecture and
    /// its resolv.conf as its last words.
    pub fn scout(&self, original: &Pod) -> Result<Pod> {
        let script = "{ uname -m; head -c 3000 /etc/resolv.conf; } >/dev/termination-log";
        let spec = self.spec(json!({"name": "scout", "command": ["sh", "-c", script]}));
        self.beside(original, "scout", spec)
    }

    /// A pod that policies and DNS treat as they do `original`. It has `labels`, but never becomes ready, so no
    /// Service sends it traffic. `scout` is its controller, so no other controller adopts it.
    pub fn twin(&self, original: &Pod, labels: Labels, scout: &Pod) -> Result<Pod> {
        let theirs = json!(original.spec);
        let mut spec = self.receiving_spec(&[briefing::TWIN_COMMAND.into()]);
        for field in ["dnsPolicy", "dnsConfig", "hostAliases", "serviceAccountName"] {
            spec[field] = theirs[field].clone();
        }
        if theirs["hostNetwork"] == true && theirs["dnsPolicy"] == "ClusterFirst" {
            spec["dnsPolicy"] = json!("Default");
        }
        let name = original.name_any();
        let is_a_label = name.len() < 64 && !name.contains('.');
        spec["hostname"] = json!(theirs["hostname"].as_str().or(is_a_label.then_some(&name)));
        spec["readinessGates"] = json!([{"conditionType": "whydns/never-ready"}]);
        let mut pod = self.beside(original, "twin", spec)?;
        let own = pod.labels_mut();
        own.remove(NAME_LABEL);
        *own = labels.into_iter().chain(std::mem::take(own)).collect();
        pod.owner_references_mut().extend(scout.controller_owner_ref(&()));
        Ok(pod)
    }

    /// A pod on the node of `original`, which the same quotas and admission rules let in.
    fn beside(&self, original: &Pod, suffix: &str, mut spec: Value) -> Result<Pod> {
        let theirs = json!(original.spec);
        spec["tolerations"] = theirs["tolerations"].clone();
        spec["runtimeClassName"] = theirs["runtimeClassName"].clone();
        if self.image_pull_secret.is_none() {
            spec["imagePullSecrets"] = theirs["imagePullSecrets"].clone();
        }
        let container = &mut spec["containers"][0];
        container["resources"]["limits"]["cpu"] = json!("1");
        // OpenShift gives each namespace its own range of users.
        let users = [&theirs["containers"][0], &theirs]
            .map(|it| it["securityContext"]["runAsUser"].as_u64());
        container["securityContext"] =
            restricted(users.into_iter().flatten().find(|user| *user > 0).unwrap_or(NOBODY));
        // A node of Fargate's takes no second pod.
        let node = theirs["nodeName"].as_str().filter(|node| !node.starts_with("fargate-"));
        self.pod(suffix, TEMPORARY, node.unwrap_or_default(), spec)
    }

    /// An ordinary pod for `node`, which gets the network and the resolv.conf that applications do.
    pub fn companion(&self, index: usize, node: &str) -> Result<Pod> {
        self.pod(&format!("probe-{index}"), PROBE_POD, node, self.idle_spec())
    }

    fn idle_spec(&self) -> Value {
        self.spec(json!({
            "name": "idle",
            "command": ["sh", "-c", "trap exit TERM; read -r _"],
            "securityContext": restricted(NOBODY),
        }))
    }

    fn spec(&self, mut container: Value) -> Value {
        container["image"] = json!(self.image);
        container["imagePullPolicy"] = json!("IfNotPresent");
        container["stdin"] = json!(true);
        // With no request, it fits on a node that is full, and is the first to be evicted.
        container["resources"] =
            json!({"requests": {"cpu": "0", "memory": "0"}, "limits": {"memory": MEMORY_LIMIT}});
        json!({
            "containers": [container],
            "restartPolicy": "Never",
            "imagePullSecrets": self.image_pull_secret.as_ref().map(|name| json!([{"name": name}])),
            "automountServiceAccountToken": false,
            "enableServiceLinks": false,
            "terminationGracePeriodSeconds": 10,
            "tolerations": [{"operator": "Exists"}],
        })
    }

    fn pod(&self, suffix: &str, kind: &str, node: &str, mut spec: Value) -> Result<Pod> {
        spec["nodeName"] = json!(node);
        let mut labels = self.labels(kind);
        // A mesh's sidecar would come between the probe and the network, and outlive the agent.
        labels["sidecar.istio.io/inject"] = json!("false");
        let metadata = json!({
            "name": format!("{}-{suffix}", self.name),
            "labels": labels,
            "annotations": {"linkerd.io/inject": "disabled"},
        });
        Ok(from_value(json!({"metadata": metadata, "spec": spec}))?)
    }

    fn labels(&self, kind: &str) -> Value {
        json!({NAME_LABEL: kind, INSTANCE_LABEL: self.name})
    }
}

/// What Pod Security's `restricted` asks of a container.
fn restricted(user: u64) -> Value {
    json!({
        "runAsNonRoot": true,
        "runAsUser": user,
        "allowPrivilegeEscalation": false,
        "capabilities": {"drop": ["ALL"]},
        "seccompProfile": {"type": "RuntimeDefault"},
    })
}
