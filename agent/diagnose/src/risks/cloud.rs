//! With `--aws`, whether the VPC resolves names and lets each node group reach the DNS pods.

use whydns_core::{facts::BackendRef, phrases::quoted, wire::packet::Transport};

use super::Audit;
use crate::{
    causes::cloud_rule,
    model::{Level, Reading},
};

/// The most nodes whose way is read.
const MAX_NODES: usize = 8;

pub fn vpc(audit: &mut Audit<'_>) -> Reading<()> {
    if !audit.reader.question.may_ask_aws {
        return Ok(());
    }
    let Some(node) = audit.typical_nodes(1)?.pop() else { return Ok(()) };
    let vpc = audit.reader.vpc(&node.metadata.name)?;
    let region =
        vpc.region.as_ref().map(|it| format!(" --region {}", quoted(it))).unwrap_or_default();
    for (is_on, level, attribute, harm) in [
        (vpc.has_dns_support, Level::High, "support", "its resolver answers nothing"),
        (
            vpc.has_dns_hostnames,
            Level::Medium,
            "hostnames",
            "private hosted zones and the private names of VPC endpoints do not resolve",
        ),
    ] {
        if !is_on {
            let fix = format!(
                "`aws ec2 modify-vpc-attribute --vpc-id {} --enable-dns-{attribute}{region}`",
                quoted(&vpc.vpc_id)
            );
            audit.add(
                "vpc_dns",
                level,
                format!("{} has DNS {attribute} turned off, so {harm}", vpc.vpc_id),
                fix,
            );
        }
    }
    Ok(())
}

pub fn paths(audit: &mut Audit<'_>) -> Reading<()> {
    if !audit.reader.question.may_ask_aws {
        return Ok(());
    }
    let pods = audit.reader.dns_pods();
    for node in audit.typical_nodes(MAX_NODES)? {
        let name = &node.metadata.name;
        let elsewhere =
            pods.clone()?.iter().filter(|pod| pod.spec.node_name.as_ref() != Some(name));
        let mut backends = elsewhere.filter_map(|pod| {
            let ip = *pod.addresses().first()?;
            Some(BackendRef {
                ip,
                port: 53,
                pod: Some(pod.metadata.name.as_str().into()),
                node: Some(pod.spec.node_name.as_deref()?.into()),
            })
        });
        let Some((backend, source)) = backends.next().zip(node.address()) else { continue };
        let verdicts = [Transport::Udp, Transport::Tcp]
            .map(|transport| cloud_rule::verdict(name, source, &backend, transport, audit.reader));
        match verdicts.into_iter().flatten().find(|it| it.allowed != Some(true)) {
            Some(verdict) if verdict.allowed.is_none() => audit.reader.note_unread(verdict.message),
            Some(verdict) => {
                let level =
                    if verdict.transport == Transport::Udp { Level::High } else { Level::Medium };
                let commands =
                    Vec::from_iter(verdict.denials.iter().map(|it| format!("`{}`", it.command)));
                let message = format!(
                    "{name} and the nodes like it cannot reach the DNS pod {backend} over {}. {}",
                    verdict.transport.name(),
                    verdict.message
                );
                audit.add("blocked_node_group", level, message, commands.join(" and "));
            }
            None => {}
        }
    }
    Ok(())
}
