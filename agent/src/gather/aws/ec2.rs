//! Fetches network interfaces and their rules from EC2. It runs the `aws` command, which takes care
//! of paging, and of retrying when EC2 throttles.

use std::{
    collections::{BTreeMap, HashMap},
    io,
    net::IpAddr,
    process::{Command, Stdio},
};

use anyhow::{Context, Result, anyhow, bail};
use ipnet::IpNet;
use kube::config::ExecConfig;
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::Value;
use whydns_diagnose::model::aws::{Acl, End, Group, PrefixLists, Vpc, VpcRoute};

/// Environment variables for `aws`. Each is set only if the operator has not set it.
const DEFAULTS: [(&str, &str); 4] = [
    ("AWS_EC2_METADATA_DISABLED", "true"),
    ("AWS_RETRY_MODE", "standard"),
    ("AWS_MAX_ATTEMPTS", "6"),
    ("AWS_PAGER", ""),
];

const WITH_MANAGED: &str = "--include-managed-resources";

/// The EC2 instance that a node runs on.
pub struct Instance {
    /// A Fargate node has none.
    pub id: Option<String>,
    pub region: Option<String>,
}

/// The error for a node that cannot be found in EC2, which costs only the paths that end there.
#[derive(Debug)]
pub struct NotInEc2(pub String);

impl std::fmt::Display for NotInEc2 {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for NotInEc2 {}

/// The `AWS_` variables with which kubectl runs this plugin, with its `--profile` as one of them.
fn variables_of(plugin: &ExecConfig) -> BTreeMap<String, String> {
    let pair = |entry: &HashMap<String, String>| {
        Some((entry.get("name")?.clone(), entry.get("value")?.clone()))
    };
    let all = plugin.env.iter().flatten().filter_map(pair);
    let mut variables: BTreeMap<_, _> = all.filter(|(name, _)| name.starts_with("AWS_")).collect();
    let words = plugin.args.iter().flatten().flat_map(|argument| argument.splitn(2, '='));
    if let Some(profile) = words.skip_while(|word| *word != "--profile").nth(1) {
        variables.insert("AWS_PROFILE".into(), profile.into());
    }
    variables
}

/// A network interface, as `describe-network-interfaces` gives it.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Interface {
    network_interface_id: String,
    subnet_id: String,
    vpc_id: String,
    #[serde(default)]
    groups: Vec<Value>,
    /// The other fields, among which are its addresses and prefixes in four different shapes.
    #[serde(flatten)]
    rest: Value,
}

impl Interface {
    /// Whether `ip` is one of the interface's addresses, or lies in a prefix that is delegated to
    /// it.
    fn has(&self, ip: IpAddr) -> bool {
        let fields = [
            ("PrivateIpAddresses", "PrivateIpAddress"),
            ("Ipv6Addresses", "Ipv6Address"),
            ("Ipv4Prefixes", "Ipv4Prefix"),
            ("Ipv6Prefixes", "Ipv6Prefix"),
        ];
        let mut texts = fields.into_iter().flat_map(|(list, field)| {
            let entries = self.rest[list].as_array().into_iter().flatten();
            entries.filter_map(move |entry| entry[field].as_str())
        });
        texts.any(|text| {
            text.parse() == Ok(ip) || text.parse::<IpNet>().is_ok_and(|prefix| prefix.contains(&ip))
        })
    }
}

/// An instance's primary interface.
fn first_of(interfaces: &[Interface]) -> Option<&Interface> {
    interfaces.iter().min_by_key(|it| it.rest["Attachment"]["DeviceIndex"].as_u64())
}

/// A client for one region of EC2, which remembers its answers.
pub struct Ec2 {
    region: Option<String>,
    /// The variables that choose the same credentials as kubectl's.
    variables: BTreeMap<String, String>,
    /// The answers so far, by the arguments that asked for them. Different paths need mostly the
    /// same answers.
    answers: BTreeMap<Vec<String>, Value>,
}

impl Ec2 {
    /// `plugin` is the program from which the kubeconfig gets its token, if it has one.
    pub fn new(region: Option<String>, plugin: Option<&ExecConfig>) -> Self {
        Self {
            region,
            variables: plugin.map(variables_of).unwrap_or_default(),
            answers: BTreeMap::new(),
        }
    }

    /// Runs `aws ec2 OPERATION ARGUMENTS`, unless it has been run before, and returns what is under `key` in its answer.
    fn describe<T: DeserializeOwned>(
        &mut self,
        operation: &str,
        arguments: &[String],
        key: &str,
    ) -> Result<T> {
        let command_line = [&[operation.to_owned()], arguments].concat();
        if !self.answers.contains_key(&command_line) {
            let mut aws = Command::new("aws");
            aws.args(["--output", "json"])
                .args(self.region.iter().map(|region| format!("--region={region}")))
                .arg("ec2")
                .args(&command_line);
            aws.envs(DEFAULTS.into_iter().filter(|(name, _)| std::env::var_os(name).is_none()));
            aws.envs(&self.variables);
            let output = aws.stdin(Stdio::null()).output().map_err(|error| match error.kind() {
                io::ErrorKind::NotFound => anyhow!("--aws needs the aws command on the path"),
                _ => anyhow!("cannot run aws: {error}"),
            })?;
            if !output.status.success() {
                bail!(explain(operation, &String::from_utf8_lossy(&output.stderr)));
            }
            self.answers.insert(
                command_line.clone(),
                serde_json::from_slice(&output.stdout).context("aws did not print JSON")?,
            );
        }
        T::deserialize(&self.answers[&command_line][key])
            .with_context(|| format!("the answer to aws ec2 {operation} is not understood"))
    }

    /// Like [`Self::describe`], with EC2 filters given as pairs of a name and a value.
    fn filtered<T: DeserializeOwned>(
        &mut self,
        operation: &str,
        filters: &[(&str, &str)],
        flag: Option<&str>,
        key: &str,
    ) -> Result<Vec<T>> {
        let filters: Value = filters
            .iter()
            .map(|(name, value)| serde_json::json!({"Name": name, "Values": [value]}))
            .collect();
        // These are the largest pages that EC2 allows.
        let page = if operation == "describe-route-tables" { 100 } else { 1000 };
        let mut arguments =
            vec!["--filters".into(), filters.to_string(), format!("--page-size={page}")];
        arguments.extend(flag.map(String::from));
        self.describe(operation, &arguments, key)
    }

    /// Lists network interfaces. EC2 hides those that a service manages, as in EKS Auto Mode, unless
    /// it is asked with a flag. An older `aws` lacks that, so it is used only when nothing is found.
    fn interfaces(&mut self, filters: &[(&str, &str)]) -> Result<Vec<Interface>> {
        let mut list = |flag| {
            self.filtered::<Interface>(
                "describe-network-interfaces",
                filters,
                flag,
                "NetworkInterfaces",
            )
        };
        let visible = list(None)?;
        if !visible.is_empty() {
            return Ok(visible);
        }
        list(Some(WITH_MANAGED)).or_else(|error| {
            if error.to_string().contains(WITH_MANAGED) { Ok(visible) } else { Err(error) }
        })
    }

    pub fn vpc(&mut self, instance: &Instance) -> Result<Vpc> {
        let id = instance.id.as_deref().context("--aws cannot start from a node of Fargate's")?;
        let interface = self.interfaces(&[("attachment.instance-id", id)])?.pop();
        let vpc_id = interface.with_context(|| format!("EC2 shows no instance {id}"))?.vpc_id;
        let mut is_on = |name: &str| {
            let arguments = [format!("--vpc-id={vpc_id}"), format!("--attribute=enableDns{name}")];
            anyhow::Ok(
                self.describe::<Value>(
                    "describe-vpc-attribute",
                    &arguments,
                    &format!("EnableDns{name}"),
                )?["Value"]
                    == true,
            )
        };
        Ok(Vpc {
            has_dns_support: is_on("Support")?,
            has_dns_hostnames: is_on("Hostnames")?,
            vpc_id,
            region: instance.region.clone(),
        })
    }

    /// Finds the interface that has `ip` on `instance`, and the rules that apply to it. Returns
    /// `None` if no interface in the instance's VPC has that address.
    pub fn end(&mut self, instance: &Instance, ip: IpAddr) -> Result<Option<End>> {
        let id = instance.id.as_deref().context("--aws cannot start from a pod on Fargate")?;
        let attached = self.interfaces(&[("attachment.instance-id", id)])?;
        let vpc = attached.first().map(|interface| interface.vpc_id.clone()).ok_or_else(|| {
            NotInEc2(format!(
                "EC2 shows no instance {id}. Are the credentials for the cluster's account and region? \
                 EKS Auto Mode's instances need aws 2.34.35 or later"
            ))
        })?;
        let mut found = attached.into_iter().find(|interface| interface.has(ip));
        if found.is_none() {
            // A pod with its own security group has a branch interface, which no instance lists.
            let filter =
                if ip.is_ipv4() { "private-ip-address" } else { "ipv6-addresses.ipv6-address" };
            found = self
                .interfaces(&[("vpc-id", &vpc), (filter, &ip.to_string())])?
                .into_iter()
                .find(|interface| interface.has(ip));
        }
        let Some(interface) = found else { return Ok(None) };

        let ids =
            interface.groups.iter().filter_map(|group| group["GroupId"].as_str()).map(String::from);
        let arguments: Vec<_> = ["--group-ids".to_owned()].into_iter().chain(ids).collect();
        let groups: Vec<Group> = if arguments.len() > 1 {
            self.describe("describe-security-groups", &arguments, "SecurityGroups")?
        } else {
            Vec::new()
        };
        let acl = self
            .filtered::<Acl>(
                "describe-network-acls",
                &[("association.subnet-id", &interface.subnet_id)],
                None,
                "NetworkAcls",
            )?
            .pop();
        let acl =
            acl.with_context(|| format!("EC2 lists no network ACL for {}", interface.subnet_id))?;
        Ok(Some(End {
            ip,
            interface: interface.network_interface_id,
            subnet: interface.subnet_id,
            groups,
            acl,
        }))
    }

    /// How the VPC routes `ip`, which is on the instance `to`, for the instance `from`. Returns `None` if the
    /// address is on an interface, and so needs no route.
    pub fn route(
        &mut self,
        from: &Instance,
        to: &Instance,
        ip: IpAddr,
    ) -> Result<Option<VpcRoute>> {
        let Some((sender, instance)) = from.id.as_deref().zip(to.id.as_deref()) else {
            return Ok(None);
        };
        if self.end(to, ip)?.is_some() {
            return Ok(None);
        }
        let receivers = self.interfaces(&[("attachment.instance-id", instance)])?;
        let senders = self.interfaces(&[("attachment.instance-id", sender)])?;
        let Some(sender) = first_of(&senders) else {
            return Ok(None);
        };
        let tables: Vec<Value> = self.filtered(
            "describe-route-tables",
            &[("vpc-id", &sender.vpc_id)],
            None,
            "RouteTables",
        )?;
        let table_with = |field: &str, value: Value| {
            tables.iter().find(|table| {
                table["Associations"].as_array().into_iter().flatten().any(|it| it[field] == value)
            })
        };
        let table = table_with("SubnetId", sender.subnet_id.as_str().into())
            .or(table_with("Main", true.into()))
            .context("EC2 lists no route table for the subnet")?;

        let routes = table["Routes"].as_array().into_iter().flatten().filter_map(|route| {
            let range = route["DestinationCidrBlock"]
                .as_str()
                .or(route["DestinationIpv6CidrBlock"].as_str())?;
            Some((range.parse::<IpNet>().ok()?, route))
        });
        let best = routes
            .filter(|(range, _)| range.contains(&ip))
            .max_by_key(|(range, _)| range.prefix_len());
        let leads_there = |route: &Value| {
            route["InstanceId"] == instance
                || receivers.iter().any(|it| route["NetworkInterfaceId"] == it.network_interface_id)
        };
        Ok(Some(VpcRoute {
            to: ip,
            table: table["RouteTableId"].as_str().unwrap_or_default().into(),
            range: best.map(|(range, _)| range),
            is_right: best
                .is_some_and(|(_, route)| route["State"] != "blackhole" && leads_there(route)),
            instance: instance.into(),
            checking_interface: first_of(&receivers)
                .filter(|it| it.rest["SourceDestCheck"] == true)
                .map(|it| it.network_interface_id.clone()),
            region: to.region.clone(),
        }))
    }

    /// The prefix lists that the ends' groups refer to.
    pub fn prefix_lists(&mut self, ends: [&End; 2]) -> Result<PrefixLists> {
        let mut lists = PrefixLists::new();
        for id in ends.into_iter().flat_map(|end| &end.groups).flat_map(Group::prefix_lists) {
            let entries: Vec<Value> = self.describe(
                "get-managed-prefix-list-entries",
                &[format!("--prefix-list-id={id}")],
                "Entries",
            )?;
            let ranges = entries.iter().filter_map(|entry| entry["Cidr"].as_str()?.parse().ok());
            lists.extend(ranges.map(|range| (id.into(), range)));
        }
        Ok(lists)
    }
}

/// Says what to do about the error that `aws` printed.
fn explain(operation: &str, errors: &str) -> String {
    let has = |codes: &[&str]| codes.iter().any(|code| errors.contains(code));
    let action: String =
        operation.split('-').map(|word| word[..1].to_uppercase() + &word[1..]).collect();
    if has(&["UnauthorizedOperation", "AccessDenied"]) {
        format!(
            "your AWS credentials may not call ec2:{action}; --aws needs only the read-only actions in docs/cluster.md"
        )
    } else if has(&["RequestLimitExceeded", "Throttling"]) {
        format!("EC2 kept throttling ec2:{action} through every retry: try again in a minute")
    } else if has(&[
        "Unable to locate credentials",
        "AuthFailure",
        "ExpiredToken",
        "RequestExpired",
        "has expired",
    ]) {
        "aws has no valid credentials: log in, or set AWS_PROFILE (on an instance, AWS_EC2_METADATA_DISABLED=false uses its role)".into()
    } else {
        format!(
            "aws ec2 {operation} failed: {}",
            errors.lines().rfind(|line| !line.trim().is_empty()).unwrap_or_default()
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_profile_is_the_one_that_the_kubeconfigs_plugin_gets() {
        let profile = |args: &[&str]| {
            let env = serde_json::json!([{"name": "AWS_PROFILE", "value": "prod"}, {"name": "PATH", "value": "/"}]);
            let plugin =
                serde_json::from_value(serde_json::json!({"env": env, "args": args})).unwrap();
            Vec::from_iter(variables_of(&plugin).into_values())
        };
        assert_eq!(profile(&["eks", "get-token"]), ["prod"]);
        assert_eq!(profile(&["--profile", "admin", "eks"]), ["admin"]);
        assert_eq!(profile(&["eks", "--profile=admin"]), ["admin"]);
    }

    #[test]
    fn an_interface_has_its_secondary_addresses_and_delegated_prefixes() {
        let interface: Interface = serde_json::from_value(serde_json::json!({
            "NetworkInterfaceId": "eni-1", "SubnetId": "subnet-1", "VpcId": "vpc-1",
            "PrivateIpAddresses": [{"PrivateIpAddress": "10.0.1.10"}, {"PrivateIpAddress": "10.0.1.4"}],
            "Ipv4Prefixes": [{"Ipv4Prefix": "10.0.1.32/28"}], "Ipv6Prefixes": [{"Ipv6Prefix": "2001:db8:0:1::/80"}],
        }))
        .unwrap();
        let has = ["10.0.1.4", "10.0.1.47", "2001:db8:0:1::5", "10.0.1.48", "10.0.1.5"]
            .map(|ip| interface.has(ip.parse().unwrap()));
        assert_eq!(has, [true, true, true, false, false]);
    }
}
