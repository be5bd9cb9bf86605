//! One interface that whydns watches, and the upkeep of its hooks.

use std::sync::Arc;

use anyhow::{Result, ensure};
use aya::programs::TcAttachType;
use whydns_core::time::Time;

use super::{
    hooks::{Hook, Hooks},
    now,
    pods::PodSide,
    programs::Programs,
    topology::{Link, Role},
};

pub struct Watched {
    pub role: Role,
    pub name: Arc<str>,
    pub pod: Option<PodSide>,
    /// Why a hook is missing, or cannot be first.
    pub error: Option<String>,
    /// Whether it has TC programs that are not whydns's.
    pub strangers: bool,
    pub audited: Time,
    /// When it last had to be attached again.
    pub contested: Time,
    /// Each hook that it should have: the direction, the program, and the hook once attached.
    hooks: Vec<(TcAttachType, &'static str, Option<Hook>)>,
}

/// What [`Watched::ensure`] found.
#[derive(Default)]
pub struct HookCheck {
    pub strangers: bool,
    /// A hook that had been attached was gone, or no longer first.
    pub displaced: bool,
    pub error: Option<String>,
}

impl Watched {
    pub fn new(link: &Link, role: Role) -> Self {
        let [ingress, egress] = if link.has_ethernet_header() {
            ["whydns_in", "whydns_out"]
        } else {
            ["whydns_in_l3", "whydns_out_l3"]
        };
        let mut hooks =
            vec![(TcAttachType::Ingress, ingress, None), (TcAttachType::Egress, egress, None)];
        // Loopback receives all that it sends.
        hooks.truncate(if role == Role::Loopback { 1 } else { 2 });
        Self {
            role,
            name: Arc::default(),
            pod: None,
            error: None,
            hooks,
            strangers: false,
            contested: Time(0),
            audited: now(),
        }
    }

    pub fn is_attached(&self) -> bool {
        self.hooks.iter().all(|(.., hook)| hook.is_some())
    }

    pub fn is_waiting(&self) -> bool {
        !self.is_attached() && self.error.is_none()
    }

    /// Attaches whichever hook is missing or no longer first.
    pub fn ensure(
        &mut self,
        index: u32,
        hooks: &mut Hooks<'_>,
        programs: &mut Programs,
        tcx: bool,
    ) -> HookCheck {
        let mut audit = HookCheck::default();
        for (direction, name, hook) in &mut self.hooks {
            let mut ensure = || -> Result<()> {
                let (program, id) = programs.classifier(name)?;
                let standing = hooks.standing(id, index, *direction)?;
                audit.strangers |= standing.strangers;
                let outranked = !tcx && standing.strangers_in_tcx;
                if hook.is_none() || !(standing.first || outranked) {
                    audit.displaced |= hook.take().is_some();
                    *hook = Some(hooks.attach(program, index, *direction, tcx)?);
                }
                ensure!(
                    !outranked,
                    "tcx programs run before its clsact filter; drop --disable tcx"
                );
                Ok(())
            };
            if let Err(error) = ensure() {
                audit.error = Some(error.root_cause().to_string());
            }
        }
        audit
    }

    /// Takes the hooks off an interface that still exists.
    pub fn detach(mut self, index: u32, hooks: &mut Hooks<'_>) {
        self.pod.iter_mut().for_each(|pod| pod.leave(hooks.owner));
        if self.hooks.iter().any(|(.., hook)| matches!(hook, Some(Hook::Filter)))
            && let Err(error) = hooks.vacate(index)
        {
            tracing::debug!("cannot leave {}: {error}", self.name);
        }
    }
}
