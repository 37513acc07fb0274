//! MCP's requests, as `rmcp` delivers them on either transport.

use std::collections::BTreeMap;
use std::ops::Bound;

use fabric_schemas::{MhsError, Object};
use rmcp::model::CancelledNotificationParam;
use rmcp::model::{CallToolRequestParams, CallToolResponse, Implementation, ListResourcesResult};
use rmcp::model::{ListToolsResult, PaginatedRequestParams, ServerCapabilities, ServerConfig};
use rmcp::model::{ReadResourceRequestParams, ReadResourceResponse, ReadResourceResult};
use rmcp::service::{NotificationContext, RequestContext};
use rmcp::{ErrorData, RoleServer, ServerHandler};
use tokio::sync::SemaphorePermit;

use super::host::Host;
use super::reply::{protocol_error, tool_result};
use super::{Projection, fixed};
use fabric_facade::offload::OUTSIDE_DISPATCH;
use fabric_facade::rpc::too_busy;

/// Tools or resources in one answer.
const PAGE: usize = 200;

type Context = RequestContext<RoleServer>;

impl ServerHandler for Projection {
    fn get_info(&self) -> ServerConfig {
        let capabilities = ServerCapabilities::builder()
            .enable_tools()
            .enable_resources();
        let name = format!("mhs-mcp:{}", self.endpoint_id);
        ServerConfig::new(capabilities.build())
            .with_server_info(Implementation::new(name, env!("CARGO_PKG_VERSION")))
            .with_instructions(fixed::instructions())
    }

    async fn list_tools(
        &self,
        request: Option<PaginatedRequestParams>,
        _: Context,
    ) -> Result<ListToolsResult, ErrorData> {
        let _place = self.admit().map_err(protocol_error)?;
        let (tools, next_cursor) = page(
            OUTSIDE_DISPATCH
                .run(self.tools())
                .await
                .map_err(protocol_error)?,
            request,
        );
        Ok(ListToolsResult {
            next_cursor,
            ..ListToolsResult::with_all_items(tools)
        })
    }

    async fn call_tool(
        &self,
        request: CallToolRequestParams,
        context: Context,
    ) -> Result<CallToolResponse, ErrorData> {
        let host = Host::of(context, &self.channel);
        let (name, arguments) = (request.name, request.arguments.unwrap_or_default());
        let answer = async {
            let _place = match ends_work(&name, &arguments) {
                true => None,
                false => Some(self.admit_call(&name, &arguments).await?),
            };
            Box::pin(self.use_tool(&name, arguments, &host)).await
        };
        Ok(tool_result(answer.await, &name).into())
    }

    async fn on_cancelled(
        &self,
        cancel: CancelledNotificationParam,
        _: NotificationContext<RoleServer>,
    ) {
        self.request_cancelled(self.channel.request(&cancel.request_id))
            .await;
    }

    async fn list_resources(
        &self,
        request: Option<PaginatedRequestParams>,
        _: Context,
    ) -> Result<ListResourcesResult, ErrorData> {
        let _place = self.admit().map_err(protocol_error)?;
        let (listed, next_cursor) = page(
            OUTSIDE_DISPATCH
                .run(self.resources())
                .await
                .map_err(protocol_error)?,
            request,
        );
        Ok(ListResourcesResult {
            next_cursor,
            ..ListResourcesResult::with_all_items(listed)
        })
    }

    async fn read_resource(
        &self,
        request: ReadResourceRequestParams,
        _: Context,
    ) -> Result<ReadResourceResponse, ErrorData> {
        let _place = self.admit().map_err(protocol_error)?;
        let contents = self.resource(&request.uri).await.map_err(protocol_error)?;
        Ok(ReadResourceResult::new(vec![contents]).into())
    }
}

impl Projection {
    fn admit(&self) -> Result<SemaphorePermit<'_>, MhsError> {
        self.memory.requests.try_acquire().map_err(|_| too_busy())
    }

    /// Past the limit, a call has a place while it is looked up, and keeps it if it makes a device safe.
    async fn admit_call(
        &self,
        tool: &str,
        arguments: &Object,
    ) -> Result<SemaphorePermit<'_>, MhsError> {
        if let Ok(place) = self.admit() {
            return Ok(place);
        }
        match self.memory.stops.try_acquire() {
            Ok(place) if self.makes_safe(tool, arguments).await => Ok(place),
            _ => Err(too_busy()),
        }
    }
}

fn ends_work(tool: &str, arguments: &Object) -> bool {
    let text = |name| arguments.get(name).and_then(|value| value.as_str());
    match tool {
        "mhs__operations" => text("cancel_operation_id").is_some(),
        "mhs__plans" => text("action") == Some("cancel"),
        _ => tool == fixed::STOP,
    }
}

/// A cursor is the last key of its page, so it holds at any member and through changes.
fn page<T: Clone>(
    items: BTreeMap<String, T>,
    request: Option<PaginatedRequestParams>,
) -> (Vec<T>, Option<String>) {
    let cursor = request.and_then(|request| request.cursor);
    let mut rest = items.range((
        cursor.map_or(Bound::Unbounded, Bound::Excluded),
        Bound::Unbounded,
    ));
    let page: Vec<_> = rest.by_ref().take(PAGE).collect();
    let cursor = rest.next().and(page.last()).map(|(key, _)| (*key).clone());
    (
        page.into_iter().map(|(_, item)| item.clone()).collect(),
        cursor,
    )
}
