//! Starts capture on this node, with Kubernetes if that is turned on.

use anyhow::Result;
use kube::Client;
use whydns_core::facts::Contact;

use crate::{
    daemon::{
        capture::{Capture, Control, Running},
        cluster,
        options::CaptureOptions,
    },
    kubernetes::view::{self, GroupWatch, ServiceWatch, View},
};

/// Starts capture without waiting for the API server, and lets `prepare` set it up before the first
/// packet. It also returns a Kubernetes client, if there are credentials for one.
pub async fn start(
    options: &CaptureOptions,
    prepare: impl FnOnce(&mut Capture, Option<&Client>),
) -> Result<(Running, Option<Client>)> {
    let Some(node) = options.node_name.clone() else {
        return Ok((Capture::start(options, |capture| prepare(capture, None))?, None));
    };
    let client = cluster::client(options).await;
    let running = Capture::start(options, |capture| {
        if let Err(error) = &client {
            capture.learn(View { trouble: Some(format!("{error:#}")), ..View::default() });
        }
        prepare(capture, client.as_ref().ok());
    })?;
    if let Ok(client) = &client {
        let client = client.clone();
        let service = ServiceWatch::start(&client, options.dns_service());
        let group = GroupWatch::start(&client, &node, options.group_by());
        let control = running.control.clone();
        tokio::spawn(async move {
            let publish = |view| control.ask(|capture| capture.learn(view));
            view::follow(&client, &node, service, Some(group), publish).await
        });
    }
    Ok((running, client.ok()))
}

/// Waits until the API server has answered, or has plainly failed to.
pub async fn first_contact(control: &Control) -> Result<()> {
    while control.ask(|capture| capture.engine.facts.cluster.contact).await? == Contact::Starting {
        tokio::time::sleep(std::time::Duration::from_millis(20)).await;
    }
    Ok(())
}
