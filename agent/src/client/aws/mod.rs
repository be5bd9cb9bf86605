//! `explain --aws`: reads the security groups and network ACLs on a path, and says whether they
//! allow it. It uses the operator's own `aws` command and credentials, and changes nothing.

mod ec2;
mod rules;

use std::net::IpAddr;

use anyhow::Result;
use k8s_openapi::api::core::v1::Node;
use kube::{Api, ResourceExt};
use whydns_core::{diagnose::Kind, facts::BackendRef, record::Query, wire::packet::Transport};

use self::{
    ec2::{Ec2, Instance, NotInEc2},
    rules::Flow,
};
use super::{
    fleet::{explain::PodInquiry, merge::Merged},
    remote::{ApiServer, ask},
};
use crate::protocol::answers::CloudVerdict;

/// The two ends of Linux's range of client ports, which are tried if no failed query gives a port.
const CLIENT_PORTS: [u16; 2] = [32768, 60999];
/// The most paths that are looked at. Those that failed most come first.
const MAX_PATHS: usize = 8;

/// Evaluates each of the pod's paths to a DNS pod on another node, and adds the verdicts to the
/// inquiry and to the findings that they bear on.
pub async fn examine(cluster: &ApiServer, inquiry: &mut PodInquiry) -> Result<()> {
    let own = instance(cluster, &inquiry.node).await?;
    let mut ec2 = Ec2::new(own.region.clone(), cluster.exec_plugin.as_ref());
    let mut verdicts = Vec::new();
    let crossings = inquiry.paths.iter().filter_map(|path| {
        let backend = path.backend.as_ref()?;
        Some((path.source?, backend, backend.node.as_deref()?, path.transport.known()?))
    });
    for (source, backend, backend_node, transport) in crossings.take(MAX_PATHS) {
        let ends = async {
            let theirs = instance(cluster, backend_node).await?;
            // A pod on Fargate has an interface of its own, in the same VPC as the client's node.
            let theirs = if theirs.id.is_some() { &theirs } else { &own };
            anyhow::Ok(ec2.end(&own, source)?.zip(ec2.end(theirs, backend.ip)?))
        };
        let ends = ends.await;
        let mut verdict = CloudVerdict {
            source,
            backend: backend.ip,
            transport,
            allowed: None,
            message: "An end's address is on no network interface of the VPC. With an overlay, \
                      check the tunnel's port between the nodes"
                .into(),
            denials: Vec::new(),
            confirms_a_finding: false,
        };
        let ends = match ends {
            Err(error) if error.is::<NotInEc2>() => {
                verdict.message = error.to_string();
                None
            }
            other => other?,
        };
        if let Some((from, to)) = ends {
            let client_ports = client_ports(&inquiry.samples, source, backend);
            let flow = Flow { from: &from, to: &to, port: backend.port, transport, client_ports };
            verdict.denials = flow.denials(&ec2.prefix_lists([&from, &to])?, own.region.as_deref());
            verdict.allowed = Some(verdict.denials.is_empty());
            let reasons = verdict.denials.iter().map(|denial| denial.message.clone());
            let reasons = reasons.reduce(|first, second| format!("{first}. {second}"));
            verdict.message = reasons.unwrap_or_else(|| {
                format!(
                    "The security groups and network ACLs of {} and {} allow the path, both ways",
                    from.interface, to.interface
                )
            });
        }
        for merged in &mut inquiry.findings {
            if is_open_block(merged, backend, transport) {
                verdict.confirms_a_finding = verdict.allowed == Some(false);
                merged.cloud.push(verdict.clone());
            }
        }
        verdicts.push(verdict);
    }
    if verdicts.is_empty() {
        tracing::warn!(
            "--aws has no path to look at: the pod sent no query to a DNS pod on another node in that time"
        );
    }
    inquiry.cloud = Some(verdicts);
    Ok(())
}

/// The EC2 instance behind the node of this name.
async fn instance(cluster: &ApiServer, name: &str) -> Result<Instance> {
    let node = ask("get nodes", Api::<Node>::all(cluster.client.clone()).get_opt(name)).await?;
    let node = node.ok_or_else(|| NotInEc2(format!("{name} has left the cluster")))?;
    let provider =
        node.spec.as_ref().and_then(|spec| spec.provider_id.as_deref()).unwrap_or_default();
    let last_part = provider.strip_prefix("aws://").and_then(|rest| rest.rsplit('/').next());
    let last_part = last_part.ok_or_else(|| {
        NotInEc2(format!("{name} is not an EC2 instance: its providerID is {provider:?}"))
    })?;
    let region = node.labels().get("topology.kubernetes.io/region").cloned();
    Ok(Instance { id: last_part.starts_with("i-").then(|| last_part.into()), region })
}

/// The source ports that the network saw on failed queries from `source` to `backend`.
fn client_ports(samples: &[Query], source: IpAddr, backend: &BackendRef) -> Vec<u16> {
    // Source NAT changes the port too, so a sample counts only if the address is still the pod's.
    let ports: Vec<_> = samples
        .iter()
        .map(|sample| &sample.asked)
        .filter(|asked| asked.backend.as_ref() == Some(backend) && asked.client.ip == source)
        .map(|asked| asked.client.port)
        .collect();
    if ports.is_empty() { CLIENT_PORTS.into() } else { ports }
}

/// Whether this path is still thought to be blocked, after all that the agents have said.
fn is_open_block(merged: &Merged, backend: &BackendRef, transport: Transport) -> bool {
    let record = merged.in_words().record;
    record.kind == Kind::PathBlocked
        && record.is_open()
        && record.backend.as_ref() == Some(backend)
        && record.transport == Some(transport.into())
}
