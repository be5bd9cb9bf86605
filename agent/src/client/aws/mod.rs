//! `explain --aws`: reads the security groups and network ACLs on a path, and says whether they
//! allow it. It uses the operator's own `aws` command and credentials, and only ever describes.

#![forbid(unsafe_code)]

mod ec2;
mod rules;

use std::{
    io::{self, Write},
    net::IpAddr,
};

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::Node;
use kube::{Api, ResourceExt};
use serde::Serialize;
use whydns_core::{
    diagnose::Kind,
    record::{Confidence, FindingState},
    wire::packet::Transport,
};

use self::{
    ec2::{Ec2, Instance},
    rules::{Denial, Flow},
};
use super::{
    fleet::explain::Explanation,
    remote::{ApiServer, ask},
};
use crate::render::paint::{BAD, DOUBT, GOOD, Paint};

/// The ends of Linux's range of client ports, for when no failed query gives one.
const CLIENT_PORTS: [u16; 2] = [32768, 60999];
const MAX_PATHS: usize = 8;

/// What the cloud's rules say of one path.
#[derive(Serialize)]
pub struct Verdict {
    source: IpAddr,
    backend: IpAddr,
    transport: Transport,
    /// `None` if the path's ends are not on network interfaces of the VPC.
    allowed: Option<bool>,
    message: String,
    denials: Vec<Denial>,
    /// Whether a finding says all this already.
    #[serde(skip)]
    pub confirms: bool,
}

impl Verdict {
    pub fn print(&self, out: &mut impl Write, paint: Paint) -> io::Result<()> {
        let (style, word) = match self.allowed {
            Some(true) => (GOOD, "AWS allows it"),
            Some(false) => (BAD, "AWS denies it"),
            None => (DOUBT, "AWS cannot tell"),
        };
        let title =
            format!("{word}: {} from {} to {}", self.transport.name(), self.source, self.backend);
        writeln!(out, "\n{}", paint.with(style, &title))?;
        paint.paragraph(out, "  rule:", &self.message)?;
        self.denials.iter().try_for_each(|denial| {
            writeln!(out, "  {}", paint.with(anstyle::Style::new(), &denial.command))
        })
    }
}

async fn instance(cluster: &ApiServer, name: &str) -> Result<Instance> {
    let node = ask("get nodes", Api::<Node>::all(cluster.client.clone()).get(name)).await?;
    let provider =
        node.spec.as_ref().and_then(|spec| spec.provider_id.as_deref()).unwrap_or_default();
    let id = provider
        .strip_prefix("aws://")
        .and_then(|rest| rest.rsplit('/').next())
        .filter(|id| id.starts_with("i-"));
    let id = id.with_context(|| {
        format!("{name} is not an EC2 instance: its providerID is {provider:?}")
    })?;
    Ok(Instance {
        id: id.into(),
        region: node.labels().get("topology.kubernetes.io/region").cloned(),
    })
}

/// Evaluates each of the pod's paths to a DNS pod on another node, and confirms what the rules deny.
pub async fn examine(cluster: &ApiServer, explanation: &mut Explanation) -> Result<()> {
    let own = instance(cluster, &explanation.node).await?;
    let mut ec2 = Ec2::new(own.region.clone());
    let mut verdicts = Vec::new();
    let ends = explanation.paths.iter().filter_map(|path| {
        Some((path, path.source?, path.backend.as_ref().filter(|it| it.node.is_some())?))
    });
    for (path, source, backend) in ends.take(MAX_PATHS) {
        let theirs = instance(cluster, backend.node.as_deref().unwrap_or_default()).await?;
        // Source NAT changes the port, so a sample's counts only if the address is still the pod's.
        let samples = explanation
            .samples
            .iter()
            .map(|sample| &sample.asked)
            .filter(|it| it.backend.as_ref() == Some(backend) && it.client.ip == source);
        let mut client_ports: Vec<_> = samples.map(|sample| sample.client.port).collect();
        if client_ports.is_empty() {
            client_ports = CLIENT_PORTS.into();
        }
        let transport = path.transport;
        let mut denials = Vec::new();
        let (allowed, message) = match (ec2.end(&own, source)?, ec2.end(&theirs, backend.ip)?) {
            (Some(from), Some(to)) => {
                let flow = Flow { from: &from, to: &to, port: backend.port, transport, client_ports };
                denials = flow.denials(&ec2.prefix_lists([&from, &to])?, own.region.as_deref());
                let reasons: Vec<_> = denials.iter().map(|denial| denial.message.as_str()).collect();
                let allows = format!("The security groups and network ACLs of {} and {} allow the path, both ways", from.interface, to.interface);
                (Some(denials.is_empty()), if denials.is_empty() { allows } else { reasons.join(". ") })
            }
            _ => (None, "An end's address is on no network interface of the VPC. With an overlay, check the tunnel's port between the nodes".into()),
        };
        let blocked =
            explanation.findings.iter_mut().map(|merged| &mut merged.finding).filter(|it| {
                it.kind == Kind::PathBlocked
                    && it.state == FindingState::Open
                    && it.backend.as_ref() == Some(backend)
                    && it.transport == Some(transport)
            });
        let mut confirms = false;
        for finding in blocked {
            if allowed == Some(false) {
                confirms = true;
                let commands: Vec<_> =
                    denials.iter().map(|denial| format!("`{}`", denial.command)).collect();
                finding.message = format!("{}. {message}", finding.observation());
                finding.confidence = Confidence::Confirmed;
                finding.next_step = format!("Add what is missing: {}", commands.join(" and "));
            } else if allowed == Some(true) {
                finding.next_step = "AWS's rules allow this path. If they were just changed, try again; if not, look at route tables and at firewalls between the nodes".into();
            }
        }
        verdicts.push(Verdict {
            source,
            backend: backend.ip,
            transport,
            allowed,
            message,
            denials,
            confirms,
        });
    }
    if verdicts.is_empty() {
        tracing::warn!(
            "--aws has no path to look at: the pod sent no query to a DNS pod on another node in that time"
        );
    }
    explanation.aws = Some(verdicts);
    Ok(())
}
