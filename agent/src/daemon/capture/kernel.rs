//! Learns the running kernel's struct offsets and drop reasons from its BTF.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use btf_rs::{Btf, Struct, Type};
use whydns_common::Layout;

/// What the running kernel's BTF says about the things that the programs read.
#[derive(Clone)]
pub struct Kernel {
    pub layout: Layout,
    /// The names of `enum skb_drop_reason`, without their prefix.
    pub drop_reasons: BTreeMap<u32, String>,
}

impl Kernel {
    pub fn read() -> Result<Self> {
        let bytes = std::fs::read("/sys/kernel/btf/vmlinux")
            .context("cannot read /sys/kernel/btf/vmlinux")?;
        let btf = Btf::from_bytes(&bytes)?;
        let at = |path: &str| offset(&btf, path).with_context(|| format!("BTF has no {path}"));
        let layout = Layout {
            skb_dev: at("sk_buff.dev")?,
            skb_sk: at("sk_buff.sk")?,
            skb_head: at("sk_buff.head")?,
            skb_tail: at("sk_buff.tail")?,
            skb_protocol: at("sk_buff.protocol")?,
            skb_network_header: at("sk_buff.network_header")?,
            skb_nfct: at("sk_buff._nfct").unwrap_or(0),
            dev_net: at("net_device.nd_net.net")?,
            net_inode: at("net.ns.inum")?,
            sock_net: at("sock_common.skc_net.net")?,
            sock_family: at("sock_common.skc_family")?,
            sock_local_port: at("sock_common.skc_num")?,
            sock_port: at("sock_common.skc_dport")?,
            sock_address: at("sock_common.skc_daddr")?,
            sock_address6: at("sock_common.skc_v6_daddr").unwrap_or(0),
            sock_errors: at("sock.sk_error_queue.qlen")?,
            task_leader: at("task_struct.group_leader")?,
            task_name: at("task_struct.comm")?,
            arm64: cfg!(target_arch = "aarch64").into(),
            drop_arguments: drop_arguments(&btf).context("BTF has no kfree_skb tracepoint")?,
        };
        Ok(Self { layout, drop_reasons: drop_reasons(&btf).unwrap_or_default() })
    }
}

/// Lists the types that are called `name`.
fn named(btf: &Btf, name: &str) -> impl Iterator<Item = Type> + use<> {
    btf.resolve_types_by_name(name).into_iter().flatten()
}

/// Finds the struct or union behind any typedefs and qualifiers.
fn composite(btf: &Btf, mut of: Type) -> Option<Struct> {
    loop {
        match of {
            Type::Struct(found) | Type::Union(found) => return Some(found),
            Type::Typedef(_) | Type::Const(_) | Type::Volatile(_) => {
                of = btf.resolve_chained_type(of.as_btf_type()?).ok()?
            }
            _ => return None,
        }
    }
}

/// Finds the byte offset of a field, given by a path of the form `struct.field.field`.
fn offset(btf: &Btf, path: &str) -> Option<u32> {
    let mut steps = path.split('.');
    let outer = named(btf, steps.next()?).find(|it| matches!(it, Type::Struct(_)))?;
    let (bits, _) = steps.try_fold((0, outer), |(bits, of), field| {
        let (more, inner) = member(btf, &composite(btf, of)?, field)?;
        Some((bits + more, inner))
    })?;
    Some(bits / 8)
}

/// Finds a field's bit offset and type, looking through anonymous structs and unions.
fn member(btf: &Btf, of: &Struct, field: &str) -> Option<(u32, Type)> {
    of.members.iter().find_map(|candidate| {
        let inner = btf.resolve_chained_type(candidate).ok()?;
        match btf.resolve_name(candidate).unwrap_or_default().as_str() {
            "" => member(btf, &composite(btf, inner)?, field)
                .map(|(bits, found)| (candidate.bit_offset() + bits, found)),
            name => (name == field).then_some((candidate.bit_offset(), inner)),
        }
    })
}

/// Counts the arguments of the `kfree_skb` tracepoint.
fn drop_arguments(btf: &Btf) -> Option<u32> {
    let typedef = named(btf, "btf_trace_kfree_skb").next()?;
    btf.chained_type_iter(typedef.as_btf_type()?).find_map(|inner| match inner {
        // The first parameter is the tracepoint's private data, which a program does not get.
        Type::FuncProto(function) => Some(function.parameters.len() as u32 - 1),
        _ => None,
    })
}

fn drop_reasons(btf: &Btf) -> Option<BTreeMap<u32, String>> {
    let Type::Enum(reasons) = named(btf, "skb_drop_reason").next()? else { return None };
    let entry = |reason: &btf_rs::EnumMember| {
        Some((
            reason.val(),
            btf.resolve_name(reason).ok()?.strip_prefix("SKB_DROP_REASON_")?.to_owned(),
        ))
    };
    Some(reasons.members.iter().filter_map(entry).collect())
}
