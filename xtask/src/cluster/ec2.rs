//! Stands in for EC2 with moto's server.
//!
//! moto holds the lab's nodes as two instances, and neither's security group admits the other. A
//! relay in front of moto pages, throttles and denies requests as EC2's documentation describes.

use std::{
    io::{BufReader, Read, Write},
    net::{TcpListener, TcpStream},
    process::Command,
    sync::{Arc, Mutex},
    thread,
};

use serde_json::Value;

use super::{Cluster, node::KubeNode, path};
use crate::{
    lab::{sandbox, servers::request_head, wait_until},
    process::{Run, remove_variables},
};

const MOTO: &str = "127.0.0.1:5000";

/// What the relay is told to do, and what it has seen.
#[derive(Default)]
pub struct Relay {
    /// The number of further requests to throttle.
    pub throttle: u32,
    /// An action to deny.
    pub deny: Option<&'static str>,
    /// Every action that was asked for.
    pub actions: Vec<String>,
    /// The number of empty first pages that the relay has served.
    pub pages: u32,
    /// Whether instances' interfaces are hidden, as EKS Auto Mode's are, from a request without the flag.
    pub hides_interfaces: bool,
    /// The access key that signed the last request.
    pub key: String,
}

/// A running moto and its relay. Dropping it stops moto.
pub struct MockEc2<'a> {
    cluster: &'a Cluster,
    endpoint: String,
    pub relay: Arc<Mutex<Relay>>,
    /// The ID of the security group of the DNS pods' node.
    pub server_group: String,
    /// The ID of that node's network interface.
    pub server_interface: String,
    /// The ID of that node's subnet.
    pub server_subnet: String,
    /// The network ACL of both subnets.
    pub acl: String,
    pub vpc: String,
}

impl<'a> MockEc2<'a> {
    /// Starts moto, and tells it of both nodes and the addresses of the pods that are running now.
    pub fn start(cluster: &'a Cluster) -> Self {
        cluster.router.daemon("moto", "moto_server --host 127.0.0.1 --port 5000");
        wait_until("moto", || cluster.router.within(|| TcpStream::connect(MOTO)).is_ok());
        let relay = Arc::<Mutex<Relay>>::default();
        let listener = cluster.router.within(|| TcpListener::bind("127.0.0.1:0")).unwrap();
        let endpoint = format!("http://{}", listener.local_addr().unwrap());
        let shared = relay.clone();
        // A thread starts in its parent's network namespace, so the relay's thread is started from
        // inside the router's.
        cluster.router.within(|| {
            drop(thread::spawn(move || {
                listener.incoming().flatten().for_each(|client| _ = relay_request(client, &shared))
            }))
        });
        let mut this = Self {
            cluster,
            endpoint,
            relay,
            server_group: String::new(),
            server_interface: String::new(),
            server_subnet: String::new(),
            acl: String::new(),
            vpc: String::new(),
        };

        this.vpc = this.aws("create-vpc --cidr-block 10.0.0.0/16 --query Vpc.VpcId");
        let vpc = this.vpc.clone();
        this.acl = this.aws(&format!("describe-network-acls --filters Name=vpc-id,Values={vpc} --query NetworkAcls[0].NetworkAclId"));
        for (node, name) in [(&cluster.near, "spot"), (&cluster.far, "system")] {
            let subnet = this.aws(&format!(
                "create-subnet --vpc-id {vpc} --cidr-block 10.0.{}.0/24 --query Subnet.SubnetId",
                node.number
            ));
            this.server_group = this.aws(&format!("create-security-group --vpc-id {vpc} --group-name {name} --description {name} --query GroupId"));
            let launch = format!(
                "run-instances --image-id ami-12c6146b --subnet-id {subnet} --private-ip-address 10.0.{}.250",
                node.number
            );
            let instance = this.aws(&format!("{launch} --security-group-ids {} --query Instances[0].[InstanceId,NetworkInterfaces[0].NetworkInterfaceId]", this.server_group));
            let (instance, interface) = instance.split_once('\t').unwrap();
            this.server_interface = interface.into();
            this.server_subnet = subnet;
            this.aws(&format!("assign-private-ip-addresses --network-interface-id {interface} --private-ip-addresses {}", node.ip));
            let pods =
                cluster.list(&format!("pods -A --field-selector spec.nodeName={}", node.name));
            let addresses = pods
                .iter()
                .filter(|pod| pod["spec"]["hostNetwork"] != true)
                .filter_map(|pod: &Value| pod["status"]["podIP"].as_str());
            this.aws(&format!("assign-private-ip-addresses --network-interface-id {interface} --private-ip-addresses {}", Vec::from_iter(addresses).join(" ")));
            this.set_provider(node, &format!("aws:///us-east-1a/{instance}"));
        }
        this
    }

    /// Sets a node's `providerID`. The API refuses to change one, so the node is made again.
    pub fn set_provider(&self, node: &KubeNode, provider: &str) {
        let mut object = self
            .cluster
            .list(&format!("nodes --field-selector metadata.name={}", node.name))
            .remove(0);
        let had_one = object["spec"]["providerID"].is_string();
        object["spec"]["providerID"] = provider.into();
        object["metadata"]["labels"]["topology.kubernetes.io/region"] = "us-east-1".into();
        object["metadata"]["resourceVersion"].take();
        let file = sandbox::file("node.json", object.to_string());
        self.cluster
            .kubectl(&format!("replace --validate=false --force={had_one} -f {}", file.display()));
    }

    /// Gives `command` made-up credentials, and leaves it no way to reach any AWS but this mock.
    pub fn aimed_at_mock(&self, mut command: Command) -> Command {
        remove_variables(&mut command, |name| name.starts_with("AWS_"));
        command.envs([
            ("AWS_ENDPOINT_URL", &*self.endpoint),
            ("AWS_ACCESS_KEY_ID", "lab"),
            ("AWS_SECRET_ACCESS_KEY", "lab"),
        ]);
        command
            .env("AWS_EC2_METADATA_DISABLED", "true")
            .env("AWS_CONFIG_FILE", path("no-aws-config"));
        command
    }

    /// Runs `aws ec2` against the mock, and returns what it printed.
    #[track_caller]
    pub fn aws(&self, arguments: &str) -> String {
        let command =
            self.cluster.command(&format!("aws --region us-east-1 --output text ec2 {arguments}"));
        self.aimed_at_mock(command).must_read().trim().into()
    }
}

impl Drop for MockEc2<'_> {
    fn drop(&mut self) {
        self.cluster.router.stop_daemon("moto");
    }
}

/// Answers one request as `relay` demands, or else passes it on to moto.
fn relay_request(client: TcpStream, relay: &Mutex<Relay>) -> Option<()> {
    let mut reader = BufReader::new(client);
    let head = request_head(&mut reader);
    let length = head.iter().find_map(|line| line.strip_prefix("Content-Length: "))?;
    let mut body = vec![0; length.parse().ok()?];
    reader.read_exact(&mut body).ok()?;
    let mut client = reader.into_inner();
    let body = String::from_utf8(body).ok()?;
    let action = body.split('&').find_map(|field| field.strip_prefix("Action="))?;
    let mut answer = |status: u16, xml: String| {
        write!(
            client,
            "HTTP/1.1 {status} \r\nConnection: close\r\nContent-Length: {}\r\n\r\n{xml}",
            xml.len()
        )
        .ok()
    };
    let error = |code: &str| {
        format!(
            "<Response><Errors><Error><Code>{code}</Code><Message>No.</Message></Error></Errors></Response>"
        )
    };

    let mut relay = relay.lock().unwrap();
    relay.actions.push(action.into());
    relay.key =
        head.iter().find_map(|line| line.split("Credential=").nth(1)?.split('/').next())?.into();
    if relay.hides_interfaces
        && body.contains("instance-id")
        && !body.contains("IncludeManagedResources=true")
    {
        return answer(200, format!("<{action}Response><networkInterfaceSet/></{action}Response>"));
    }
    if relay.throttle > 0 {
        relay.throttle -= 1;
        return answer(503, error("RequestLimitExceeded"));
    }
    if relay.deny == Some(action) {
        return answer(403, error("UnauthorizedOperation"));
    }
    // With a filter, EC2 may return an empty page that has more pages after it. The first page here
    // is always one of those.
    if action == "DescribeNetworkInterfaces" && !body.contains("NextToken=") {
        relay.pages += 1;
        return answer(
            200,
            format!(
                "<{action}Response><networkInterfaceSet/><nextToken>more</nextToken></{action}Response>"
            ),
        );
    }
    let mut moto = TcpStream::connect(MOTO).ok()?;
    let body = body.replace("&NextToken=more", "");
    let kept: String = head
        .iter()
        .filter(|line| !line.starts_with("Content-Length"))
        .map(|line| format!("{line}\r\n"))
        .collect();
    write!(moto, "{kept}Connection: close\r\nContent-Length: {}\r\n\r\n{body}", body.len()).ok()?;
    std::io::copy(&mut moto, &mut client).ok().map(drop)
}
