//! Evaluates security groups and network ACLs as a VPC does.
//!
//! Security groups are stateful, so only the query has to be allowed, and any rule of any of an
//! interface's groups can allow it. Network ACLs are stateless, so the reply has to be allowed too.
//! They apply only between subnets, and the lowest-numbered rule that matches decides.

use std::net::IpAddr;

use ipnet::IpNet;
use whydns_core::{correlate::Direction, phrases::quoted, wire::packet::Transport};

use crate::model::{
    Denial,
    aws::{AclEntry, End, Permission, PrefixLists},
};

/// The number of a network ACL's default rule, which denies whatever no other rule matches.
const DEFAULT_RULE: u32 = 32767;

/// The way in which a packet crosses a security group or a network ACL.
#[derive(Clone, Copy, Eq, PartialEq)]
enum RuleDirection {
    Ingress,
    Egress,
}

impl RuleDirection {
    /// The word for it in an `aws` command.
    fn name(self) -> &'static str {
        match self {
            Self::Ingress => "ingress",
            Self::Egress => "egress",
        }
    }

    /// The words that go before the peer's address in a message.
    fn way(self) -> &'static str {
        match self {
            Self::Ingress => "in from",
            Self::Egress => "out to",
        }
    }
}

/// The DNS traffic from a client to a server, which is to be checked against the rules.
pub struct Flow<'a> {
    pub from: &'a End,
    pub to: &'a End,
    /// The server's port.
    pub port: u16,
    pub transport: Transport,
    /// The client's source ports, to each of which a reply must be able to return.
    pub client_ports: Vec<u16>,
}

/// Whether a rule's protocol and port range include `transport` and `port`. The protocol `-1`
/// stands for all traffic.
fn covers(protocol: &str, ports: Option<(i32, i32)>, transport: Transport, port: u16) -> bool {
    let named = matches!(
        (protocol, transport),
        ("udp" | "17", Transport::Udp) | ("tcp" | "6", Transport::Tcp)
    );
    protocol == "-1" || (named && ports.is_none_or(|(from, to)| (from..=to).contains(&port.into())))
}

/// Whether `ip` lies in the CIDR range `range`.
fn within(range: &str, ip: IpAddr) -> bool {
    range.parse::<IpNet>().is_ok_and(|range| range.contains(&ip))
}

impl Permission {
    /// Whether this rule allows traffic to `port` with `peer` at the other end.
    fn allows(&self, peer: &End, transport: Transport, port: u16, lists: &PrefixLists) -> bool {
        let by_range = self
            .ip_ranges
            .iter()
            .chain(&self.ipv6_ranges)
            .any(|range| within(&range.value, peer.ip));
        let by_group = self
            .user_id_group_pairs
            .iter()
            .any(|pair| peer.groups.iter().any(|group| group.group_id == pair.value));
        let by_list = self.prefix_list_ids.iter().any(|list| {
            lists.iter().any(|(id, range)| *id == list.value && range.contains(&peer.ip))
        });
        covers(&self.ip_protocol, self.from_port.zip(self.to_port), transport, port)
            && (by_range || by_group || by_list)
    }
}

impl Flow<'_> {
    /// Everything that stops the query or its reply, in the order in which the packets meet it.
    pub fn denials(&self, lists: &PrefixLists, region: Option<&str>) -> Vec<Denial> {
        use RuleDirection::{Egress, Ingress};
        let client = self.from;
        let server = self.to;
        let server_ports = [self.port];
        let by_acl = |end, direction, peer, ports: &[u16]| {
            if client.subnet == server.subnet {
                None
            } else {
                self.by_acl(end, direction, peer, ports)
            }
        };
        let all = [
            // The query.
            self.by_groups(client, Egress, server, lists),
            by_acl(client, Egress, server, &server_ports),
            by_acl(server, Ingress, client, &server_ports),
            self.by_groups(server, Ingress, client, lists),
            // The reply.
            by_acl(server, Egress, client, &self.client_ports),
            by_acl(client, Ingress, server, &self.client_ports),
        ];
        let region =
            region.map(|region| format!(" --region {}", quoted(region))).unwrap_or_default();
        all.into_iter()
            .flatten()
            .map(|denial| Denial {
                command: format!("aws ec2 {}{region}", denial.command),
                ..denial
            })
            .collect()
    }

    /// The denial by `end`'s security groups, if none of their rules lets the query out to `peer`
    /// or in from it, as `direction` says.
    fn by_groups(
        &self,
        end: &End,
        direction: RuleDirection,
        peer: &End,
        lists: &PrefixLists,
    ) -> Option<Denial> {
        let rules = || {
            end.groups.iter().flat_map(|group| match direction {
                RuleDirection::Ingress => &group.ip_permissions,
                RuleDirection::Egress => &group.ip_permissions_egress,
            })
        };
        let denied = |transport: &Transport| {
            !rules().any(|rule| rule.allows(peer, *transport, self.port, lists))
        };
        if !denied(&self.transport) {
            return None;
        }
        let group = end.groups.first()?;

        // The suggested rule names the peer's security group if it has one, because that covers its
        // whole node group, including nodes that join later.
        let source = match peer.groups.first() {
            Some(theirs) => format!("UserIdGroupPairs=[{{GroupId={}}}]", theirs.group_id),
            None if peer.ip.is_ipv4() => format!("IpRanges=[{{CidrIp={}/32}}]", peer.ip),
            None => format!("Ipv6Ranges=[{{CidrIpv6={}/128}}]", peer.ip),
        };
        let rule = |transport| {
            quoted(&format!(
                "IpProtocol={transport},FromPort={port},ToPort={port},{source}",
                port = self.port
            ))
        };
        let missing: Vec<_> =
            [Transport::Udp, Transport::Tcp].into_iter().filter(denied).map(rule).collect();
        let way = direction.way();
        let direction = direction.name();
        let names = |end: &End| {
            whydns_core::phrases::listed(
                end.groups.iter().map(|group| format!("{} ({})", group.group_id, group.group_name)),
            )
        };
        Some(Denial {
            id: group.group_id.clone(),
            direction: Direction::Query,
            message: format!(
                "No rule of security group {} lets {} {} {way} {} in {}",
                names(end),
                self.protocol(),
                self.port,
                peer.ip,
                names(peer)
            ),
            command: format!(
                "authorize-security-group-{direction} --group-id {} --ip-permissions {}",
                quoted(&group.group_id),
                missing.join(" ")
            ),
        })
    }

    /// The denial by `end`'s network ACL, if it stops packets for any of `ports` on their way out
    /// to `peer` or in from it, as `direction` says.
    fn by_acl(
        &self,
        end: &End,
        direction: RuleDirection,
        peer: &End,
        ports: &[u16],
    ) -> Option<Denial> {
        let egress = direction == RuleDirection::Egress;
        let entries = || end.acl.entries.iter().filter(|entry| entry.egress == egress);
        let deciding_entry = |port: u16| {
            let matches = |entry: &&AclEntry| {
                [&entry.cidr_block, &entry.ipv6_cidr_block]
                    .into_iter()
                    .flatten()
                    .any(|range| within(range, peer.ip))
                    && covers(
                        &entry.protocol,
                        entry.port_range.map(|ports| (ports.from, ports.to)),
                        self.transport,
                        port,
                    )
            };
            entries().filter(matches).min_by_key(|entry| entry.rule_number)
        };
        let (port, entry) = ports
            .iter()
            .map(|&port| (port, deciding_entry(port)))
            .find(|(_, entry)| entry.is_none_or(|entry| entry.rule_action != "allow"))?;

        // The new rule must come before the one that denies. It gets the highest free number below
        // that rule's, or ten more than the last rule's if only the default rule denies. If no
        // number is free, the command replaces a rule instead.
        let number = entry.map(|entry| entry.rule_number).filter(|&number| number < DEFAULT_RULE);
        let last = entries()
            .map(|entry| entry.rule_number)
            .filter(|&number| number < DEFAULT_RULE)
            .max()
            .unwrap_or(0);
        let limit = number.unwrap_or((last + 11).min(DEFAULT_RULE));
        let free = (1..limit).rev().find(|&free| entries().all(|entry| entry.rule_number != free));
        let verb = if free.is_some() { "create" } else { "replace" };
        let is_query = ports == [self.port];
        let what = if is_query { "query" } else { "reply" };
        let range =
            if is_query { format!("From={port},To={port}") } else { "From=1024,To=65535".into() };
        let way = direction.way();
        let direction = direction.name();
        let block = if peer.ip.is_ipv4() {
            format!("--cidr-block {}/32", peer.ip)
        } else {
            format!("--ipv6-cidr-block {}/128", peer.ip)
        };
        let id = &end.acl.network_acl_id;
        let rule = number.map_or("The default rule".into(), |number| format!("Rule {number}"));
        Some(Denial {
            id: id.clone(),
            direction: if is_query { Direction::Query } else { Direction::Reply },
            message: format!(
                "{rule} of network ACL {id}, on {}, denies the {what} ({} to port {port}) {way} {}",
                end.subnet,
                self.protocol(),
                peer.ip
            ),
            command: format!(
                "{verb}-network-acl-entry --network-acl-id {} --{direction} --rule-number {} --protocol {} --port-range {range} {block} --rule-action allow",
                quoted(id),
                free.or(number).unwrap_or(1),
                self.transport,
            ),
        })
    }

    fn protocol(&self) -> &'static str {
        self.transport.name()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    fn end(number: u8, ingress: Value, entries: Value) -> End {
        let everything = json!([{"IpProtocol": "-1", "IpRanges": [{"CidrIp": "0.0.0.0/0"}]}]);
        let group = json!({"GroupId": format!("sg-{number}"), "IpPermissions": ingress, "IpPermissionsEgress": everything});
        let acl = from_value(json!({"NetworkAclId": format!("acl-{number}"), "Entries": entries}))
            .unwrap();
        End {
            ip: [10, 0, number, 4].into(),
            interface: "eni".into(),
            subnet: format!("subnet-{number}"),
            groups: vec![from_value(group).unwrap()],
            acl,
        }
    }

    fn entry(number: u32, egress: bool, action: &str, ports: Option<(u16, u16)>) -> Value {
        let protocol = if ports.is_some() { "17" } else { "-1" };
        let ports = ports.map(|(from, to)| json!({"From": from, "To": to}));
        json!({"RuleNumber": number, "Egress": egress, "RuleAction": action, "Protocol": protocol, "CidrBlock": "10.0.0.0/16", "PortRange": ports})
    }

    /// The entries of a network ACL that allows everything.
    fn allow_all() -> Value {
        json!([entry(100, true, "allow", None), entry(100, false, "allow", None)])
    }

    fn denials(from: &End, to: &End) -> Vec<Denial> {
        let lists = PrefixLists::from([("pl-1".into(), "10.0.1.0/24".parse().unwrap())]);
        Flow { from, to, port: 53, transport: Transport::Udp, client_ports: vec![40000] }
            .denials(&lists, None)
    }

    #[test]
    fn any_kind_of_rule_can_allow_a_flow() {
        for (protocol, ports, peers, allowed) in [
            (
                "udp",
                (53, 53),
                json!({"IpRanges": [{"CidrIp": "10.0.1.0/24", "Description": "x"}]}),
                true,
            ),
            (
                "17",
                (0, 65535),
                json!({"UserIdGroupPairs": [{"GroupId": "sg-1", "UserId": "1"}]}),
                true,
            ),
            ("-1", (-1, -1), json!({"PrefixListIds": [{"PrefixListId": "pl-1"}]}), true),
            ("tcp", (53, 53), json!({"IpRanges": [{"CidrIp": "0.0.0.0/0"}]}), false),
            ("udp", (1025, 65535), json!({"IpRanges": [{"CidrIp": "0.0.0.0/0"}]}), false),
            (
                "udp",
                (53, 53),
                json!({"UserIdGroupPairs": [{"GroupId": "sg-2"}], "Ipv6Ranges": [{"CidrIpv6": "::/0"}]}),
                false,
            ),
        ] {
            let mut rule = peers;
            rule["IpProtocol"] = protocol.into();
            rule["FromPort"] = ports.0.into();
            rule["ToPort"] = ports.1.into();
            assert_eq!(
                denials(&end(1, json!([]), allow_all()), &end(2, json!([rule]), allow_all()))
                    .is_empty(),
                allowed,
                "{rule}"
            );
        }
    }

    #[test]
    fn the_command_adds_only_what_is_missing() {
        let tcp = json!([{"IpProtocol": "tcp", "FromPort": 53, "ToPort": 53, "IpRanges": [{"CidrIp": "10.0.0.0/8"}]}]);
        let mut client = end(1, json!([]), allow_all());
        client.groups[0].ip_permissions_egress.clear();
        let commands: Vec<_> = denials(&client, &end(2, tcp, allow_all()))
            .into_iter()
            .map(|denial| denial.command)
            .collect();
        assert!(
            commands[0].starts_with("aws ec2 authorize-security-group-egress --group-id sg-1")
                && commands[0].contains("=tcp")
        );
        let rule = "'IpProtocol=udp,FromPort=53,ToPort=53,UserIdGroupPairs=[{GroupId=sg-1}]'";
        assert_eq!(
            commands[1..],
            [format!(
                "aws ec2 authorize-security-group-ingress --group-id sg-2 --ip-permissions {rule}"
            )]
        );
    }

    #[test]
    fn acls_are_stateless_ordered_and_only_between_subnets() {
        let server = end(
            2,
            json!([{"IpProtocol": "-1", "IpRanges": [{"CidrIp": "0.0.0.0/0"}]}]),
            allow_all(),
        );
        let entries = json!([
            entry(100, true, "allow", None),
            entry(100, false, "allow", None),
            entry(90, false, "deny", Some((32768, 65535)))
        ]);
        let mut client = end(1, json!([]), entries);
        let [denial] = &denials(&client, &server)[..] else { panic!("expected one denial") };
        assert!(
            denial
                .message
                .starts_with("Rule 90 of network ACL acl-1, on subnet-1, denies the reply"),
            "{denial:?}"
        );
        assert!(
            denial.command.contains(
                "--ingress --rule-number 89 --protocol udp --port-range From=1024,To=65535"
            ),
            "{denial:?}"
        );
        client.acl.entries.clear();
        assert_eq!(denials(&client, &server).len(), 2);
        client.subnet.clone_from(&server.subnet);
        assert!(denials(&client, &server).is_empty());
    }
}
