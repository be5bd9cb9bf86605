//! The security groups and network ACLs at the two ends of a path, as EC2 describes them.

use std::net::IpAddr;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::Reading;

/// The way from a client's address on one node to a backend's on another.
#[derive(Clone, Debug, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize)]
pub struct Crossing {
    pub node: String,
    pub source: IpAddr,
    pub backend_node: String,
    pub backend: IpAddr,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum CloudPath {
    Rules(Box<PathRules>),
    /// An end's address is on no network interface of the VPC, so only a tunnel or a route can lead there.
    OutsideVpc {
        routes: Reading<Vec<VpcRoute>>,
    },
    /// The backend's node cannot be found in EC2.
    NotInEc2 {
        error: String,
    },
}

/// The two attributes of a VPC that its resolver depends on.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Vpc {
    pub vpc_id: String,
    pub has_dns_support: bool,
    pub has_dns_hostnames: bool,
    pub region: Option<String>,
}

/// What the route table of the sender's subnet does with an address that is on no interface.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct VpcRoute {
    pub to: IpAddr,
    pub table: String,
    /// The range of the route that fits best, and whether that leads to `instance`.
    pub range: Option<IpNet>,
    pub is_right: bool,
    /// The instance that has the address.
    pub instance: String,
    /// Its first interface, if EC2 drops what is not addressed to the interface itself.
    pub checking_interface: Option<String>,
    pub region: Option<String>,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct PathRules {
    pub from: End,
    pub to: End,
    pub prefix_lists: PrefixLists,
    pub region: Option<String>,
}

/// The address ranges of managed prefix lists, each with the ID of its list.
pub type PrefixLists = Vec<(String, IpNet)>;

/// A security group, as EC2 describes it.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(rename_all = "PascalCase", default)]
pub struct Group {
    pub group_id: String,
    pub group_name: String,
    /// The inbound rules.
    pub ip_permissions: Vec<Permission>,
    pub ip_permissions_egress: Vec<Permission>,
}

/// One rule of a security group.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(rename_all = "PascalCase", default)]
pub struct Permission {
    pub ip_protocol: String,
    pub from_port: Option<i32>,
    pub to_port: Option<i32>,
    pub ip_ranges: Vec<Peer>,
    pub ipv6_ranges: Vec<Peer>,
    pub user_id_group_pairs: Vec<Peer>,
    pub prefix_list_ids: Vec<Peer>,
}

/// The other side that a rule allows: a CIDR range, a group's ID or a prefix list's ID.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct Peer {
    #[serde(alias = "CidrIp", alias = "CidrIpv6", alias = "GroupId", alias = "PrefixListId")]
    pub value: String,
}

/// A network ACL, as EC2 describes it.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(rename_all = "PascalCase", default)]
pub struct Acl {
    pub network_acl_id: String,
    pub entries: Vec<AclEntry>,
}

/// One rule of a network ACL.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(rename_all = "PascalCase", default)]
pub struct AclEntry {
    pub rule_number: u32,
    pub egress: bool,
    pub protocol: String,
    pub rule_action: String,
    pub cidr_block: Option<String>,
    pub ipv6_cidr_block: Option<String>,
    pub port_range: Option<PortRange>,
}

#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize)]
#[serde(rename_all = "PascalCase", default)]
pub struct PortRange {
    pub from: i32,
    pub to: i32,
}

/// One end of a path: an address, the IDs of its interface and subnet, and the rules that apply
/// there.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct End {
    pub ip: IpAddr,
    pub interface: String,
    pub subnet: String,
    pub groups: Vec<Group>,
    pub acl: Acl,
}

impl Group {
    /// The IDs of the prefix lists that the group's rules refer to.
    pub fn prefix_lists(&self) -> impl Iterator<Item = &str> {
        let rules = self.ip_permissions.iter().chain(&self.ip_permissions_egress);
        rules.flat_map(|rule| &rule.prefix_list_ids).map(|list| list.value.as_str())
    }
}
