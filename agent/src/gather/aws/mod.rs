//! Reads the security groups, network ACLs and route tables on a path. It uses the operator's own `aws` command and
//! credentials, and changes nothing.

mod ec2;

use std::sync::Arc;

use anyhow::{Result, bail};
use k8s_openapi::api::core::v1::Node;
use kube::{Api, ResourceExt};
use tokio::sync::Mutex;
use whydns_diagnose::model::{
    Unread,
    aws::{CloudPath, Crossing, PathRules, Vpc},
};

use self::ec2::{Ec2, Instance, NotInEc2};
use super::remote::{ApiServer, ask};

/// Runs one read at a time, because most need the same answers from EC2.
#[derive(Default)]
pub struct AwsReader(Arc<Mutex<Session>>);

#[derive(Default)]
struct Session {
    ec2: Option<Ec2>,
    /// The first failure. Missing credentials or throttling would make every read wait for the same.
    failure: Option<String>,
}

impl AwsReader {
    pub async fn vpc(&self, cluster: &ApiServer, node: &str) -> Result<Vpc> {
        self.with_ec2(cluster, instance(cluster, node).await?, Ec2::vpc).await
    }

    pub async fn read(&self, cluster: &ApiServer, crossing: &Crossing) -> Result<CloudPath> {
        let own = instance(cluster, &crossing.node).await?;
        let path = async {
            let (theirs, crossing) =
                (instance(cluster, &crossing.backend_node).await?, crossing.clone());
            self.with_ec2(cluster, own, move |ec2, own| read_path(ec2, own, &theirs, &crossing))
                .await
        };
        match path.await {
            Err(error) if error.is::<NotInEc2>() => {
                Ok(CloudPath::NotInEc2 { error: error.to_string() })
            }
            result => result,
        }
    }

    /// Runs `read` on a thread of its own, since `aws` takes seconds in which other requests would time out.
    async fn with_ec2<T: Send + 'static>(
        &self,
        cluster: &ApiServer,
        own: Instance,
        read: impl FnOnce(&mut Ec2, &Instance) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let mut session = self.0.clone().lock_owned().await;
        let plugin = cluster.exec_plugin.clone();
        tokio::task::spawn_blocking(move || {
            let Session { ec2, failure } = &mut *session;
            if let Some(failure) = failure {
                bail!("{failure}");
            }
            let ec2 = ec2.get_or_insert_with(|| Ec2::new(own.region.clone(), plugin.as_ref()));
            read(ec2, &own).inspect_err(|error| {
                if !error.is::<NotInEc2>() {
                    *failure = Some(format!("{error:#}"));
                }
            })
        })
        .await?
    }
}

fn read_path(
    ec2: &mut Ec2,
    own: &Instance,
    theirs: &Instance,
    crossing: &Crossing,
) -> Result<CloudPath> {
    // A pod on Fargate has an interface of its own, in the same VPC as the client's node.
    let theirs = if theirs.id.is_some() { theirs } else { own };
    let Some((from, to)) = ec2.end(own, crossing.source)?.zip(ec2.end(theirs, crossing.backend)?)
    else {
        let ways = [(own, theirs, crossing.backend), (theirs, own, crossing.source)];
        let routes = ways
            .into_iter()
            .filter_map(|(from, to, ip)| ec2.route(from, to, ip).transpose())
            .collect::<Result<_>>();
        return Ok(CloudPath::OutsideVpc {
            routes: routes.map_err(|error| Unread::new(format!("{error:#}"))),
        });
    };
    let prefix_lists = ec2.prefix_lists([&from, &to])?;
    Ok(CloudPath::Rules(Box::new(PathRules { from, to, prefix_lists, region: own.region.clone() })))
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
