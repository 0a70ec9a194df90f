// Changes to Swagger UI's components.

/** Whether a schema's type, which the field's own line shows, is all that there is to say of it. */
function isOnlyAType({ type, items, additionalProperties, ...rest }) {
  const inner = [items, additionalProperties].filter(each => typeof each === "object");
  return Object.keys(rest).length === 0 && inner.every(isOnlyAType);
}

export const plainerViewer = ({ React }) => ({
  components: {
    // There is one server: the page's own.
    ServersContainer: () => null,
    // It would be a link within a button. Opening a route still puts that route in the address.
    DeepLink: ({ text }) => React.createElement("span", null, text),
  },
  wrapComponents: {
    // A route is read a moment after it opens, and until then its button would do nothing.
    execute: Execute => props => (props.operation?.size ? React.createElement(Execute, props) : null),
    JSONSchema202012KeywordAnyOf: AnyOf => props =>
      props.schema?.anyOf?.every(isOnlyAType) ? null : React.createElement(AnyOf, props),
  },
});
