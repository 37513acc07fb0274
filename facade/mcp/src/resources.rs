//! MCP resources: the devices, their manifests and state (TPT-043), and artifacts (TPT-047).

use std::collections::BTreeMap;

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use fabric_facade::IntoRequest;
use fabric_facade::methods::ListDevices;
use fabric_schemas::{Code, DeviceId, Digest, Labels, MhsError, json};
use rmcp::model::{Resource, ResourceContents};
use serde_json::Value;

use super::Projection;
use super::reply::bounded;

const JSON: &str = "application/json";
const ARTIFACT_SCHEME: &str = "mhs+artifact://";
/// In base 64 it still fits a frame.
const MAX_ARTIFACT_BYTES: usize = 2 * 1024 * 1024;

pub fn artifact_uri(device: &DeviceId, digest: Digest) -> String {
    format!(
        "{}/{digest}",
        device.as_str().replacen("mhs://", ARTIFACT_SCHEME, 1)
    )
}

impl Projection {
    /// By URI.
    pub(super) async fn resources(&self) -> Result<BTreeMap<String, Resource>, MhsError> {
        let (root, mut listed) = (format!("{}/devices", self.endpoint_id), BTreeMap::new());
        let mut add = |uri: String, name: String, description: String| {
            let resource = Resource::new(&uri, name).with_description(description);
            listed.insert(uri, resource.with_mime_type(JSON));
        };
        add(
            root.clone(),
            "devices".to_owned(),
            "The devices that you may read".to_owned(),
        );
        for device in self.manifests().await? {
            let (path, about) = (device.device_id.path(), &device.description);
            let title = format!("{} ({})", about.display_name, about.mode);
            add(
                format!("{root}/{path}"),
                path.to_owned(),
                format!("The manifest of {title}"),
            );
            for id in about.resources.iter().map(|it| &it.resource_id) {
                let uri = format!("{root}/{path}/resources/{id}");
                add(
                    uri,
                    format!("{path}/{id}"),
                    format!("The present state of {title}"),
                );
            }
        }
        Ok(listed)
    }

    pub(super) async fn resource(&self, uri: &str) -> Result<ResourceContents, MhsError> {
        let unknown = || {
            let message = format!("there is no resource {:?}", json::abridge(uri, 200));
            MhsError::new(Code::ResourceUnknown, message).remedy("`resources/list` has them all.")
        };
        if let Some(rest) = uri.strip_prefix(ARTIFACT_SCHEME) {
            let (device, digest) = rest.rsplit_once('/').ok_or_else(unknown)?;
            let device = format!("mhs://{device}").parse().map_err(|_| unknown())?;
            return self
                .artifact(uri, &device, digest.parse().map_err(|_| unknown())?)
                .await;
        }
        let path = uri.strip_prefix(&format!("{}/", self.endpoint_id));
        let segments: Vec<_> = path.ok_or_else(unknown)?.split('/').collect();
        let document: Value = match segments[..] {
            ["devices"] => self.call(ListDevices::default().read_as()).await?,
            ["devices", bench, device] => self.describe(&format!("{bench}/{device}")).await?,
            ["devices", bench, device, "resources", resource] => {
                let device = self.manifest(&format!("{bench}/{device}")).await?;
                self.state(&device, Some(resource), Labels::default())
                    .await?
                    .json
            }
            _ => return Err(unknown()),
        };
        bounded(ResourceContents::text(document.to_string(), uri).with_mime_type(JSON))
    }

    async fn artifact(
        &self,
        uri: &str,
        device: &DeviceId,
        digest: Digest,
    ) -> Result<ResourceContents, MhsError> {
        let bytes = self
            .upstream
            .artifact(device, digest, MAX_ARTIFACT_BYTES)
            .await?;
        if bytes.len() > MAX_ARTIFACT_BYTES {
            let error = MhsError::new(Code::PayloadTooLarge, "MCP serves artifacts of up to 2 MiB");
            return Err(error.remedy("Fetch it with `labfabric artifact`."));
        }
        Ok(ResourceContents::blob(BASE64.encode(bytes), uri))
    }
}
